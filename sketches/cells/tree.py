"""The decoded cells as a tree, with an estimate of the number of points in each, and its coresets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sketches.cells.grids import NestedGrids, get_levels
from sketches.coresets.coreset import Coreset
from sketches.dynamic.items import HASH
from sketches.dynamic.settings import Settings


class CellLayer(NamedTuple):
    """The cells of one depth, sorted by hash."""

    cells: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class CellTree:
    """The arrays have one row per cell, ordered by depth. `depths` holds the rows of each depth."""

    centers: np.ndarray
    levels: np.ndarray  # log2 of the width
    counts: np.ndarray
    parents: np.ndarray  # -1 for a root, and where unmatched deletions have emptied the parent
    depths: list[slice]
    exact_depth_count: int  # the number of depths with exact counts
    settings: Settings
    columns: Sequence[str] | None

    @property
    def exact(self) -> bool:
        return self.exact_depth_count == len(self.depths)

    def sum_children(self, values: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """Return, for each cell, the sum of `values` over its children among `rows`."""
        return np.bincount(self.parents[rows] + 1, values[rows], len(self.counts) + 1)[1:]

    def build_positive_coreset(self, is_kept: np.ndarray | None = None) -> Coreset:
        """Return a coreset of the cells that have no kept child.

        From the roots down, the counts of each cell's kept children are scaled to sum to its count. `is_kept` has
        one boolean per cell; by default all cells are kept.
        """
        if self.exact:
            weights = np.zeros(len(self.counts))
            weights[self.depths[-1]] = self.counts[self.depths[-1]]
        else:
            weights = np.where(self.counts > 0, self.counts, 0) * (True if is_kept is None else is_kept)
            for rows in self.depths[1:]:
                totals, parents = self.sum_children(weights, rows), self.parents[rows]
                factors = np.divide(weights, totals, out=np.zeros(len(totals)), where=totals > 0)
                weights[rows] *= np.where(parents >= 0, factors[parents], 0)
                weights[totals > 0] = 0
        is_positive = weights > 0
        return Coreset(
            self.centers[is_positive],
            weights[is_positive],
            metric=self.settings.metric,
            columns=self.columns,
            copies=weights[is_positive] * self.exact,
            exact=self.exact,
            unmatched_deletes=round(-weights[weights < 0].sum()),
            max_k=self.settings.max_k,
        )


def build_tree(
    layers: list[CellLayer], grids: NestedGrids, exact_depth_count: int, columns: Sequence[str] | None
) -> CellTree:
    """Link `layers`, one per depth, into a tree. The first `exact_depth_count` layers have exact counts."""
    ends = np.cumsum([len(layer.cells) for layer in layers]).tolist()
    depths = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    parents = np.full(ends[-1], -1)
    for depth in range(1, len(layers)):
        if len(parent_hashes := layers[depth - 1].cells[:, HASH]):
            expected_hashes = grids.compute_parents(layers[depth].cells, depth)[:, HASH]
            rows = np.searchsorted(parent_hashes, expected_hashes).clip(max=len(parent_hashes) - 1)
            parents[depths[depth]] = np.where(
                parent_hashes[rows] == expected_hashes, depths[depth - 1].start + rows, -1
            )
    return CellTree(
        centers=np.concatenate(
            [grids.compute_centers(layer.cells, depth) for depth, layer in enumerate(layers)]
        ),
        levels=np.concatenate([get_levels(layer.cells) for layer in layers]),
        counts=np.concatenate([layer.counts for layer in layers]),
        parents=parents,
        depths=depths,
        exact_depth_count=exact_depth_count,
        settings=grids.settings,
        columns=columns,
    )


def build_heavy_cell_coreset(tree: CellTree, max_cells: int) -> Coreset:
    """Return the coreset of Frahling and Sohler, "Coresets in dynamic geometric data streams" (STOC 2005).

    A cell is heavy if its diameter times its count exceeds δ·OPT, and each heavy cell without a heavy child becomes
    a point. The points of a light cell move to the heavy cells within its parent. With δ exponentially small in the
    dimension, the paper proves a (1 ± ε) coreset. Here δ·OPT is the lowest threshold that leaves `max_cells` heavy
    cells, so the accuracy is measured, not proved, and it decreases with the dimension.
    """
    if len(tree.counts) <= max_cells:
        return tree.build_positive_coreset()
    # log2(diameter × count), without the factor √dim that all diameters share.
    log_costs = tree.levels + np.log2(np.maximum(tree.counts, 1))
    is_heavy = log_costs > np.partition(log_costs, -max_cells - 1)[-max_cells - 1]
    is_heavy[tree.depths[0]] = True  # a root has no parent that could receive its points
    # A heavy cell on the finest grid can still be wide, as with a timestamp column, so its points replace it.
    is_heavy[tree.depths[-1]] = is_heavy[tree.parents[tree.depths[-1]]]
    return tree.build_positive_coreset(is_heavy)
