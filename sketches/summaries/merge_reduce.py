"""Merge and reduce: Bentley and Saxe's logarithmic method, as Har-Peled and Mazumdar use it (STOC 2004).

Blocks of points are reduced to coresets, and two coresets of one level are merged and reduced to one of the next.
A point passes through about log2(n / size) reductions, so an error of ε in each compounds to (1+ε)^log2(n / size).
Here the size is a parameter, and it does not grow to compensate.
"""

from functools import partial
from typing import Any

import numpy as np

from sketches.coresets import reductions
from sketches.coresets.coreset import Coreset
from sketches.errors import InvalidInputError
from sketches.redo_log import Step, plan_assignment
from sketches.summaries.base import Summary
from sketches.validation import OBJECTIVE_POWERS

BLOCK_FACTOR = 4  # a block has this many times `size` rows; longer blocks need fewer error-adding reductions


class MergeReduce(Summary):
    """A streaming summary built on any reduction. See `Summary` for the other arguments.

    Args:
        reduction: A method of `Coreset.reduce`.
        objective: The cost that the reductions preserve, "k-median" or "k-means".
    """

    method = "merge-reduce"

    def __init__(
        self, dim: int, *, reduction: str = "sensitivity", objective: str = "k-median", **options: Any
    ) -> None:
        for name, value, choices in (
            ("reduction", reduction, reductions.METHODS),
            ("objective", objective, OBJECTIVE_POWERS),
        ):
            if not isinstance(value, str) or value not in choices:
                raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        self.reduction, self.objective = reduction, objective
        super().__init__(dim, **options)

    def _initialize_state(self) -> None:
        block_size = BLOCK_FACTOR * self.size
        self._rows, self._weights = np.empty((block_size, self.dim)), np.empty(block_size)
        self._buffered_count = 0
        self._levels: dict[int, Coreset] = {}

    def _add_rows(self, rows: np.ndarray, weights: np.ndarray) -> list[Step]:
        # Rows beyond `_buffered_count` are unused, so writing them does not change the summary yet.
        row_count = min(len(rows), len(self._rows) - self._buffered_count)
        target = slice(self._buffered_count, self._buffered_count + row_count)
        self._rows[target], self._weights[target] = rows[:row_count], weights[:row_count]
        steps = [plan_assignment(self, _buffered_count=target.stop)]
        if target.stop == len(self._rows):
            steps += [self._merge_levels, partial(self._add_rows, rows[row_count:], weights[row_count:])]
        return steps

    def _merge_levels(self) -> list[Step]:
        """Reduce the full block and all levels below the first empty one together, like a binary carry."""
        target = min(set(range(len(self._levels) + 1)) - set(self._levels))
        seed = int(self._rewind_rng().integers(2**32))
        merged = self._reduce_union([self._levels[level] for level in range(target)], seed)
        levels = {level: coreset for level, coreset in self._levels.items() if level > target} | {
            target: merged
        }
        return [self._save_rng, plan_assignment(self, _levels=levels, _buffered_count=0)]

    def _reduce_union(self, parts: list[Coreset], seed: int) -> Coreset:
        """Reduce the union of `parts` and the buffered rows to at most `size` points."""
        rows, weights = self._rows[: self._buffered_count], self._weights[: self._buffered_count]
        union = Coreset(
            np.concatenate([rows, *(part.points for part in parts)]),
            np.concatenate([weights, *(part.weights for part in parts)]),
            copies=np.concatenate([weights, *(part.copies for part in parts)]),
            exact=all(part.exact for part in parts),
            **self._coreset_options,
        )
        if len(union) <= self.size:
            return union
        return union.reduce(self.size, self.reduction, k=self.max_k, objective=self.objective, seed=seed)

    def _build_coreset(self) -> Coreset:
        return self._reduce_union(list(self._levels.values()), self.seed)

    @property
    def nbytes(self) -> int:
        level_bytes = sum(part.points.nbytes + 2 * part.weights.nbytes for part in self._levels.values())
        return self._rows.nbytes + self._weights.nbytes + level_bytes
