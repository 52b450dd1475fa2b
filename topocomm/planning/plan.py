"""`Plan`: the trees that one collective runs on, and what the model expects of them."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from topocomm.collectives import Collective
from topocomm.planning import bounds, cost, network
from topocomm.planning.network import Network
from topocomm.planning.tree import Tree
from topocomm.topology.machine import Topology


@dataclass(frozen=True)
class Plan:
    """The result of `topocomm.plan`. Read it through `to_dict`; its attributes are internal."""

    topology: Topology
    collective: Collective
    algorithm: str
    links: str
    nbytes: int | None
    trees: tuple[Tree, ...] = field(repr=False)
    network: Network = field(repr=False, compare=False)

    @cached_property
    def bandwidth(self) -> float:
        return self.network.bandwidth(self.trees)

    @cached_property
    def pipeline(self) -> tuple[float, int]:
        return cost.pipeline(self.network, self.trees, self.nbytes or 0)

    @cached_property
    def bound(self) -> float:
        allowed = self.network if self.links == "nvlink" else network.all_links(self.topology)
        return max(self.bandwidth, bounds.tree_bound(allowed, self.collective, self.trees))

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `topocomm plan`. Every figure in it is modelled. One GPU has no bandwidth: those are None."""
        return {
            "format": "topocomm.plan",
            "version": 1,
            "origin": "modelled",
            "collective": str(self.collective),
            "algorithm": self.algorithm,
            "links": self.links,
            "bytes": self.nbytes,
            "gpus": list(self.topology.gpus),
            "kind": "trees",
            "trees": [
                {
                    "root": tree.root,
                    "share": tree.share,
                    "reduce": [list(edge) for edge in tree.reduce],
                    "broadcast": [list(edge) for edge in tree.broadcast],
                }
                for tree in self.trees
            ],
            "algbw_gb_per_s": _gb_per_s(self.bandwidth),
            "bound_gb_per_s": _gb_per_s(self.bound),
            "predicted_us": None if self.nbytes is None else round(self.pipeline[0] * 1e6, 2),
        }


def _gb_per_s(bytes_per_second: float) -> float | None:
    return float(f"{bytes_per_second / 1e9:.6g}") if math.isfinite(bytes_per_second) else None
