"""Braverman, Frahling, Lang, Sohler and Yang, "Clustering high dimensional dynamic data streams" (ICML 2017).

A point's distance to any centres is that of its root's centre, plus the differences between its cells' centres
at successive depths. Summed over the points, each cell's centre has its count minus its children's as weight.
With sampled counts, that estimates any cost without bias at a given guess, but some weights are negative.

The paper proves (1 ± ε) for k-median, in space k ε⁻² poly(d log Δ). Our K-sets are sized by
`max_k`, so accuracy is measured, not proved. Rectifying makes the weights positive, and adds some bias.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from sketches.cells.tree import CellTree
from sketches.coresets.coreset import Coreset
from sketches.errors import InvalidInputError


class SignedCoreset:
    """Points with weights of either sign. It evaluates centres; to search for centres, use `rectified()`."""

    def __init__(self, tree: CellTree) -> None:
        weights = tree.counts - tree.sum_children(tree.counts)
        self.points, self.weights = tree.centers[weights != 0], weights[weights != 0]
        self._tree = tree

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        return f"<SignedCoreset: {len(self)} points, {(self.weights < 0).sum()} of negative weight>"

    def cost(self, centers: ArrayLike, objective: str = "k-median") -> float:
        """Return the estimated cost of (k, dim) `centers`.

        Raises:
            InvalidInputError: `centers` is invalid, or `objective` is not "k-median" or "k-means".
        """
        if objective == "k-center":
            raise InvalidInputError("signed weights estimate sums, not the k-center cost: use rectified()")
        positive_cost, negative_cost = (
            Coreset(
                self.points,
                np.maximum(sign * self.weights, 0),
                metric=self._tree.settings.metric,
                columns=self._tree.columns,
            ).cost(centers, objective)
            for sign in (1, -1)
        )
        return positive_cost - negative_cost

    def rectified(self) -> Coreset:
        """Return a coreset with positive weights and the same total weight.

        The paper lowers children's counts that exceed their parent's. This method also raises counts that are too
        low, which leaves no weight at the centres of wide cells. A cell's diameter grows with √dim, so a sampled
        cell whose subtree is too shallow to locate its points is dropped in favour of siblings with deeper ones.
        """
        tree = self._tree
        sufficient_depth = tree.exact_depth_count + math.ceil(math.log2(tree.settings.dim) / 2) - 1
        subtree_depths, is_kept = np.zeros(len(tree.counts), np.int64), np.ones(len(tree.counts), bool)
        for depth in range(len(tree.depths) - 1, max(tree.exact_depth_count, 1) - 1, -1):
            rows = tree.depths[depth]
            parents = tree.parents[rows]
            subtree_depths[rows] = np.maximum(subtree_depths[rows], min(depth, sufficient_depth))
            np.maximum.at(subtree_depths, parents[parents >= 0], subtree_depths[rows][parents >= 0])
            is_kept[rows] = subtree_depths[rows] == subtree_depths[parents]
        return tree.build_positive_coreset(is_kept)


def theorem_size(epsilon: float, k: int, dim: int, delta: int) -> int:
    """Return k·(d·L)⁴/ε², rounded up, where d is `dim` and L = max(log2 `delta`, 1).

    It shows the scale of the paper's bound, which its abstract gives as k ε⁻² poly(d log Δ). Taking the fourth
    power as the polynomial, and 1 as the constant, is our choice. No accuracy is promised at this size.

    Raises:
        InvalidInputError: `epsilon` is not between 0 and 0.5, or another argument is below 1.
    """
    if not 0 < epsilon < 0.5 or min(k, dim, delta) < 1:
        raise InvalidInputError(
            "the theorem needs epsilon between 0 and 0.5, and k, dim and delta of at least 1"
        )
    return math.ceil(k * dim**4 * max(math.log2(delta), 1) ** 4 / epsilon**2)


def print_theorem(epsilon: float, k: int, dim: int, delta: int) -> None:
    """Print `theorem_size` for these arguments."""
    size = theorem_size(epsilon, k, dim, delta)
    print(
        f"For ε = {epsilon:g}, the bound k·poly(d·log Δ)/ε² is {size:,} cells, if poly is the fourth power."
    )
