"""Launches with attributes, which need a GPU of compute capability 9.0."""

import cupy

from tools import vgpu

from .. import driver
from ..support import copy, load, new_stream, zeros

# The steps of the kernel `follow_script`. After "skip", the first block leaves out one step.
_STEPS = ("wait", "trigger", "add", "poll", "post", "skip")


def counted():
    word, stream = zeros(0, 1), new_stream()
    driver.launch("every_block_writes", stream, word, is_remote=True, is_dependent=True)
    stream.synchronize()
    stream.begin_capture()
    driver.launch("every_block_writes", stream, word, is_remote=True, is_dependent=True)
    stream.end_capture().launch(stream)
    return list(vgpu.launches().items())


def _issue(item, stream, word, flag):
    match item.split():
        case ["record"]:
            stream.record(cupy.cuda.Event(disable_timing=True))
        case ["copy"]:
            copy(word[2:3], word[3:], stream)
        case ["elsewhere", *steps]:
            other = new_stream()
            _issue(" ".join(["plain", *steps]), other, word, flag)
            stream.wait_event(other.record())
        case [kind, *steps]:
            script = sum((_STEPS.index(step) + 1) * 10**place for place, step in enumerate(steps))
            driver.launch("follow_script", stream, script, word, flag, blocks=2, is_dependent=kind == "dependent")


def chains(cases, is_captured):
    """For each list of work on one stream: the kind of problem that it has, or else the sum of its additions."""
    load(0, "follow_script")
    found = []
    for case in cases:
        word, flag, stream = zeros(0, 4), zeros(0, 1), new_stream()
        if is_captured:
            stream.begin_capture()
        for item in case.split(", "):
            _issue(item, stream, word, flag)
        if is_captured:
            stream.end_capture().launch(stream)
        cupy.cuda.runtime.deviceSynchronize()
        kinds = {problem.split()[0].rstrip(":") for problem in vgpu.take_problems()}
        found.append(" ".join(kinds) or int(word.get()[0]))
    return found
