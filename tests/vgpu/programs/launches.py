"""Launches with attributes, which need a GPU of compute capability 9.0."""

from tools import vgpu

from .. import driver
from ..support import new_stream, zeros


def counted():
    word, stream = zeros(0, 1), new_stream()
    driver.launch("every_block_writes", stream, word, is_remote=True, is_dependent=True)
    stream.synchronize()
    stream.begin_capture()
    driver.launch("every_block_writes", stream, word, is_remote=True, is_dependent=True)
    stream.end_capture().launch(stream)
    return list(vgpu.launches().items())
