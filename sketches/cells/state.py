"""The linear tables of cells that the methods "telescoping" and "heavy-cells" share.

Under a guess 2^g of the cost, cells of width 2^a sample points at the rate min(1, 2^(a-g)), which selects the
strata s >= g - a. A point therefore adds each of its cells to the K-set numbered s + a, and the K-sets from g up
hold the sample for the guess g. Decoding uses the smallest guess at which all of them decode.

In addition, each depth has a K-set of all points. Where it decodes, exact counts replace the sampled counts,
which removes the noise from the widest cells. It also bounds the error from copies of a point without ids. Those
share one hash and are sampled all together or not at all, but their weight stays within the finest cell that is
counted exactly.

Cells do not store ids. To count unmatched deletes and repeated ids, each stratum has a small K-set of the hashes
of its items.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from sketches.cells.counts import CellCounts
from sketches.cells.grids import NestedGrids, get_depths, get_levels
from sketches.cells.telescoping import SignedCoreset
from sketches.cells.tree import CellLayer, CellTree, build_heavy_cell_coreset, build_tree
from sketches.coresets.coreset import Coreset
from sketches.dynamic.items import (
    HASH,
    PAYLOAD,
    TAG,
    create_empty_items,
    get_counts,
    get_item_width,
    get_payload_words,
    group_by_stratum,
    merge_items,
    sort_items,
)
from sketches.dynamic.sampler import STRATA
from sketches.dynamic.settings import PLAIN_ROWS, Settings
from sketches.errors import CorruptDataError, InvalidInputError
from sketches.redo_log import RedoLog, Step

GUESSES = range(-1100, 1100)  # every possible sum of a float's exponent and a stratum
EXACT = GUESSES.stop  # the K-set of all points at a depth has the number EXACT + depth
HASHED = EXACT + 64  # the K-set of a stratum's hashes has the number HASHED + stratum
MAX_KSET_BYTES = 64 << 20
_CHUNK_BYTES = 16 << 20


class _KSetMap(dict[int, CellCounts]):
    """K-sets by number, created on first access."""

    def __init__(self, layout: Settings) -> None:
        self._cell_layout, self._hash_layout = layout, replace(layout, max_k=1)

    def __missing__(self, number: int) -> CellCounts:
        return self.setdefault(
            number, CellCounts(self._cell_layout if number < HASHED else self._hash_layout)
        )


class CellState:
    """The `sketches.state.SketchState` of the methods "telescoping" and "heavy-cells".

    Raises:
        InvalidInputError: One K-set would exceed `MAX_KSET_BYTES`.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.grids = settings, NestedGrids(settings)
        layout = self.grids.layout
        kset_bytes = 8 * (PAYLOAD + layout.payload_words) * PLAIN_ROWS * layout.plain_buckets
        if kset_bytes > MAX_KSET_BYTES:
            raise InvalidInputError(
                f"method {settings.method!r} with dim={settings.dim} and max_k={settings.max_k} would need "
                f"{kset_bytes >> 20} MB for each of about 50 tables: lower either, or use the default method"
            )
        self.redo_log = RedoLog()
        self.kset_numbers = range(GUESSES.start, HASHED + STRATA.stop)
        self.ksets = _KSetMap(layout)

    @property
    def nbytes(self) -> int:
        return sum(kset.nbytes for kset in self.ksets.values())

    def add_items(self, words: np.ndarray, tags: np.ndarray, counts: np.ndarray) -> list[Step]:
        if not len(words):
            return []
        steps: list[Step] = []
        items_by_stratum = group_by_stratum(words, tags, counts, self.settings)
        for stratum, items in items_by_stratum.items():
            has_id = items[:, TAG, None] != 0
            hashes = self.grids.create_items(has_id, items[:, HASH], get_counts(items))
            steps.append(partial(self.ksets[HASHED + stratum].add_items, hashes))
        points = np.concatenate(list(items_by_stratum.values()))
        strata = np.repeat(list(items_by_stratum), [len(items) for items in items_by_stratum.values()])
        chunk_size = max(
            _CHUNK_BYTES // (8 * get_item_width(self.grids.layout) * (self.grids.max_depth + 1)), 1
        )
        for start in range(0, len(points), chunk_size):
            chunk = slice(start, start + chunk_size)
            steps.append(partial(self._add_cells, points[chunk], strata[chunk]))
        return steps

    def _add_cells(self, points: np.ndarray, strata: np.ndarray) -> list[Step]:
        layers = list(self.grids.generate_cells(get_payload_words(points, self.settings), get_counts(points)))
        steps: list[Step] = [
            partial(self.ksets[EXACT + depth].add_items, cells) for depth, cells in enumerate(layers)
        ]
        cells = np.concatenate(layers)
        numbers = (get_levels(cells) + np.tile(strata, len(layers))).astype(np.int16)
        order = np.argsort(numbers, kind="stable")
        starts = np.flatnonzero(np.diff(numbers[order])) + 1
        return steps + [
            partial(self._add_rows, int(numbers[rows[0]]), cells, rows) for rows in np.split(order, starts)
        ]

    def _add_rows(self, number: int, cells: np.ndarray, rows: np.ndarray) -> list[Step]:
        return self.ksets[number].add_items(cells.take(rows, axis=0))

    def merge_state(self, other: Self, sign: int) -> list[Step]:
        return [
            partial(self.ksets[number].merge_counts, source, sign) for number, source in other.ksets.items()
        ]

    def restore_kset(self, number: int, cells: np.ndarray) -> None:
        """Add the (n, width) `cells` that were read from a file to the K-set `number`.

        Raises:
            CorruptDataError: A cell cannot belong to that K-set.
        """
        if number < HASHED:
            self.grids.validate_cells(cells)
            if number >= EXACT and (get_depths(cells) != number - EXACT).any():
                raise CorruptDataError(f"K-set {number} has a cell at the wrong depth")
        RedoLog(self.ksets[number].add_items(cells)).replay()

    def _decode_sample(self, numbers: range) -> tuple[np.ndarray, int]:
        """Find the lowest of `numbers` from which all K-sets decode. Return their items, and that number."""
        decoded, lowest_number = [create_empty_items(self.grids.layout)], numbers.start
        for number in sorted((number for number in self.ksets if number in numbers), reverse=True):
            if (cells := self.ksets[number].decode_cells()) is None:
                lowest_number = number + 1
                break
            decoded.append(cells)
        return sort_items(merge_items(decoded)), lowest_number

    def _add_fault_counts(self, coreset: Coreset) -> Coreset:
        hashes, lowest_number = self._decode_sample(range(HASHED, self.kset_numbers.stop))
        counts, inverse_rate = get_counts(hashes), 2 ** (lowest_number - HASHED)
        unmatched_count = -int(counts[counts < 0].sum()) * inverse_rate
        # Exactly counted cells can reveal unmatched deletes that the sample of hashes omits.
        coreset.unmatched_deletes = max(coreset.unmatched_deletes, unmatched_count)
        coreset.repeated_items = (
            int((counts - 1)[(counts > 0) & (hashes[:, PAYLOAD] != 0)].sum()) * inverse_rate
        )
        return coreset

    def _decode_tree(self, columns: Sequence[str] | None) -> CellTree:
        layers, max_depth = list[CellLayer](), self.grids.max_depth
        for depth in range(max_depth + 1):
            if (cells := self.ksets[EXACT + depth].decode_cells()) is None:
                break
            layers.append(CellLayer(cells, get_counts(cells).astype(np.float64)))
        exact_depth_count = len(layers)
        if exact_depth_count <= max_depth:
            sample, guess = self._decode_sample(GUESSES)
            for depth in range(exact_depth_count, max_depth + 1):
                cells = sample[get_depths(sample) == depth]
                inverse_rates = 2.0 ** np.clip(guess - get_levels(cells), 0, 64)
                layers.append(CellLayer(cells, get_counts(cells) * inverse_rates))
        return build_tree(layers, self.grids, exact_depth_count, columns)

    def build_signed_coreset(self, columns: Sequence[str] | None) -> SignedCoreset:
        """Return the telescoping estimate, whose coordinates are named `columns`."""
        return SignedCoreset(self._decode_tree(columns))

    def build_coreset(self, columns: tuple[str, ...] | None) -> Coreset:
        tree = self._decode_tree(columns)
        if self.settings.method == "heavy-cells":
            coreset = build_heavy_cell_coreset(tree, PLAIN_ROWS * self.grids.layout.plain_buckets)
        else:
            coreset = SignedCoreset(tree).rectified()
        return self._add_fault_counts(coreset)
