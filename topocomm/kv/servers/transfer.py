"""Moves whole keys between a worker and the servers, in batches: for `init`, `load` and `save`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from topocomm.kv import checkpoint
from topocomm.kv.checkpoint import Manifest, Saved
from topocomm.kv.keys import ID, RESIDUALS, VALUES, Array, Key
from topocomm.kv.loading import Contents
from topocomm.kv.servers import requests
from topocomm.kv.servers.messages import Message
from topocomm.kv.servers.requests import Put
from topocomm.kv.servers.session import Part, Session
from topocomm.kv.servers.sharding import ranges_of, rows_of

_MOST_ENTRIES = 4096


class _Chunk(NamedTuple):
    """Rows of one plane on one server. A dense key's part is one row."""

    server: int
    entry: dict[str, int]
    nbytes: int


def upload(session: Session, new: Contents, places: Iterable[int]) -> dict[int, Array]:
    """Puts the keys on the servers, and returns the sum of each place's residuals."""
    parts, residuals, nbytes = defaultdict[int, Part](Part), dict[int, Array](), 0
    # Two thirds, which leaves room for the catalogue's changes that a request brings along.
    budget = min(checkpoint.CHUNK_BYTES, session.most_bytes * 2 // 3)

    def flush() -> None:
        session.check_sizes(parts, {})
        puts = {each: Message({"op": "put", "puts": part.entries}, part.arrays) for each, part in parts.items()}
        session.check_on_disk(session.ask(puts), "Nothing was changed.")
        parts.clear()

    for saved, place in zip(new.keys, places, strict=False):
        for server, put in _puts(saved, place, new, len(session.servers), budget):
            entry, arrays = requests.put_of(put)
            size = sum(each.nbytes for each in arrays) + len(str(entry)) + 32
            if nbytes + size > budget or len(parts[server].entries) >= _MOST_ENTRIES:
                flush()
                nbytes = 0
            parts[server].add(entry, *arrays)
            nbytes += size
        for residual in checkpoint.residuals(saved, new.fetch):
            residuals[place] = residual + residuals.get(place, 0)
    flush()
    return residuals


def download(session: Session, manifest: Manifest, residuals: Mapping[int, Array]) -> Iterator[Any]:
    """Lists the keys in the manifest, and returns the bytes of the checkpoint. The caller holds the servers."""
    specs, places, servers = session.catalogue.specs, session.catalogue.places, session.servers
    held = [list[Key]() for _ in servers]
    for key, spec in specs.items():
        for server in servers if spec.is_table else dict(ranges_of(spec, places[key], len(servers))):
            held[server].append(key)
    replies = session.ask(
        {each: Message({"op": "describe", "places": [places[key] for key in held[each]]}) for each in servers}
    )
    described = [dict(zip(held[each], replies[each]["keys"], strict=True)) for each in servers]
    for key, spec in specs.items():
        steps, rows, pushes = zip(*(each[key] for each in described if key in each), strict=True)
        manifest.add(spec, max(steps), sum(rows), max(pushes), int(places[key] in residuals))

    def chunks(saved: Saved, plane: int) -> Iterator[_Chunk]:
        spec, itemsize = saved.spec, saved.type_and_shape(plane)[0].itemsize
        entry = {"place": places[spec.key], "plane": plane}
        if spec.is_table:
            for server in servers:
                for first in range(0, rows := described[server][spec.key][1], step := checkpoint.rows_per_chunk(spec)):
                    end = min(rows, first + step)
                    yield _Chunk(
                        server, entry | {"first": first, "end": end}, (end - first) * max(8, spec.size * itemsize)
                    )
        elif plane < RESIDUALS:
            for server, part in ranges_of(spec, entry["place"], len(servers)):
                yield _Chunk(server, entry | {"first": 0, "end": 1}, (part.stop - part.start) * itemsize)

    arrays = _read(session, (each for tensor in manifest.tensors() for each in chunks(*tensor)))

    def chunks_of(saved: Saved, plane: int) -> Iterable[Array]:
        return (
            [residuals[places[saved.spec.key]]] if plane >= RESIDUALS else (next(arrays) for _ in chunks(saved, plane))
        )

    return checkpoint.contents(manifest, chunks_of)


def _puts(saved: Saved, place: int, new: Contents, servers: int, budget: int) -> Iterator[tuple[int, Put]]:
    spec, counters = saved.spec, {"step": saved.step, "pushes": saved.pushes, "epoch": new.epoch}
    if not spec.is_table:
        for server, part in ranges_of(spec, place, servers):
            empty = Put(place, spec._replace(shape=(size := part.stop - part.start,)), counters, None, {})
            # A key without states still has its step.
            yield from [(server, empty)] * (not saved.planes)
            for plane in saved.planes:
                yield server, empty._replace(planes={plane: new.fetch(saved, plane, part.start, size)})
        return
    for server in range(servers):
        yield server, Put(place, spec, counters, np.empty(0, ID), {VALUES: np.empty(0, spec.dtype)})
    for ids, planes in checkpoint.batches(saved, new.fetch, max(1, budget // (16 + 24 * spec.size))):
        assert ids is not None
        for server, rows in enumerate(rows_of(ids, servers)):
            yield server, Put(place, spec, counters, ids[rows], {number: each[rows] for number, each in planes.items()})


def _read(session: Session, chunks: Iterator[_Chunk]) -> Iterator[Array]:
    """Each chunk's bytes, in order."""
    batch, nbytes = list[_Chunk](), 0
    for chunk in chunks:
        if batch and (nbytes + chunk.nbytes > checkpoint.CHUNK_BYTES or len(batch) >= _MOST_ENTRIES):
            yield from _read_batch(session, batch)
            batch, nbytes = [], 0
        batch.append(chunk)
        nbytes += chunk.nbytes
    yield from _read_batch(session, batch)


def _read_batch(session: Session, batch: list[_Chunk]) -> list[Array]:
    parts, found = defaultdict[int, Part](Part), dict[int, Array]()
    for number, chunk in enumerate(batch):
        parts[chunk.server].entries.append(chunk.entry)
        parts[chunk.server].sinks.append(partial(found.__setitem__, number))
    reads = {server: Message({"op": "read", "reads": part.entries}) for server, part in parts.items()}
    session.ask(reads, sinks={server: part.sinks for server, part in parts.items()})
    return [found[number] for number in range(len(batch))]
