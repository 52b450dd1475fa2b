"""The linear program that divides a message among trees so that it moves fastest."""

import highspy
import numpy as np

from topocomm.planning.network import Network, Vector
from topocomm.planning.tree import Tree


class Packing:
    """Maximises the sum of the trees' rates within the links' capacities. Trees can be added between solves."""

    def __init__(self, network: Network) -> None:
        self._network = network
        # The solver's tolerances are absolute, so keep the numbers near 1.
        self._unit = float(np.median(network.capacity))
        self.trees: list[Tree] = []
        self._solver = highspy.Highs()
        for option, value in (("output_flag", False), ("presolve", "off"), ("solver", "simplex")):
            self._solver.setOptionValue(option, value)
        for capacity in network.capacity:
            self._solver.addRow(-highspy.kHighsInf, capacity / self._unit, 0, np.empty(0, np.int32), np.empty(0))

    def add(self, tree: Tree, least_rate: float = 0) -> None:
        crossings = self._network.crossings(tree.edges)
        rows = np.flatnonzero(crossings).astype(np.int32)
        self._solver.addCol(-1, least_rate / self._unit, highspy.kHighsInf, len(rows), rows, crossings[rows])
        self.trees.append(tree)

    def solve(self) -> tuple[Vector, Vector]:
        """Each tree's rate in bytes per second, and each link's price: what one more unit of it would gain."""
        self._solver.run()
        solution = self._solver.getSolution()
        return np.maximum(solution.col_value, 0) * self._unit, np.maximum(np.negative(solution.row_dual), 0)
