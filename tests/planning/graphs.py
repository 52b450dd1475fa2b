"""Random NVLink graphs."""

from itertools import combinations

from hypothesis import strategies as st

import topocomm
from tests.support.commands import matrix_text


@st.composite
def connected_lanes(draw, most=7):
    size = draw(st.integers(2, most))
    lanes = [[0] * size for _ in range(size)]
    for one, other in combinations(range(size), 2):
        lanes[one][other] = lanes[other][one] = draw(st.integers(0, 2))
    for gpu in range(1, size):
        above = draw(st.integers(0, gpu - 1))
        lanes[gpu][above] = lanes[above][gpu] = max(1, lanes[gpu][above])
    return lanes


def load(lanes, folder):
    (folder / "topo.txt").write_text(matrix_text(lanes))
    return topocomm.Topology.load(folder / "topo.txt", fabric="mesh", nvlink_speed=1)
