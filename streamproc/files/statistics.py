"""Column statistics of an entire file, collected in one pass and in constant memory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.limits import MAX_UNSTORED_ID
from streamproc.batches import Operation, is_text
from streamproc.files.row_filter import RowFilter
from streamproc.files.source import RowBatch, SourceLocation, SourceSchema
from streamproc.pipeline.events.operations import find_incomplete_removal

_VALUES_PER_STEP = 1 << 16  # fits the processor's cache
_MAX_MEDIAN_VALUES = 1 << 21


def _count_stored_id_bytes(ids: pa.Array) -> int:
    """Return the length of the longest of `ids` as text, or 0 if all are integers that need no `store_ids`."""
    if pa.types.is_integer(ids.type):
        byte_count, has_text = max(len(str(bound or 0)) for bound in pc.min_max(ids).as_py().values()), False
    elif is_text(ids.type):
        byte_count = pc.max(pc.binary_length(ids)).as_py() or 0
        has_text = not pc.all(pc.ascii_is_decimal(ids), min_count=0).as_py()
    else:
        return 0
    return byte_count if has_text or byte_count >= len(str(MAX_UNSTORED_ID)) else 0


class ColumnStatistics:
    """The ranges, moments and precision of the coordinates.

    Rows with a missing coordinate count only if `includes_incomplete_rows`, which is when they will be filled.
    Rows that `row_filter` removes do not count.

    Attributes:
        incomplete_removal: The file and line of the first deletion or update that does not state its point.
        stored_id_bytes: The UTF-8 length of the longest id, in the batches whose ids need `store_ids`.
        minimum, maximum: Of each coordinate of the inserted points, shape (dim,).
        fits_float32: Whether float32 represents every value exactly.
        uses_float32_precision: Whether some value has the last bit of a float32 mantissa set.
    """

    def __init__(
        self,
        schema: SourceSchema,
        includes_incomplete_rows: bool = False,
        row_filter: RowFilter | None = None,
    ) -> None:
        self.row_filter = row_filter
        self.dim = dim = schema.dim
        self._includes_incomplete_rows = includes_incomplete_rows
        self._checks_removals = not schema.operation_format.is_unordered
        self.inserted_count = self.deleted_count = 0
        self.has_ids = False
        self.stored_id_bytes = 0
        self.incomplete_removal: tuple[SourceLocation, int] | None = None
        self.minimum, self.maximum = np.full(dim, np.inf), np.full(dim, -np.inf)
        self.is_integral = self.is_unit_length = self.fits_float32 = self.has_six_decimals = True
        self.uses_float32_precision = False
        # Counts, sums and sums of squares, relative to one value of each column to avoid cancellation.
        self._shift = np.full(dim, np.nan)
        self._inserted_sums, self._deleted_sums = np.zeros((3, dim)), np.zeros((3, dim))
        self._sample, self._sampling_rate = np.empty((0, dim)), 1.0
        self._random = np.random.default_rng(0)

    def add_batch(self, batch: RowBatch) -> None:
        """Include the events of `batch`."""
        ids = batch.events.ids
        self.has_ids |= ids is not None and ids.null_count < len(ids)
        if ids is not None:
            self.stored_id_bytes = max(self.stored_id_bytes, _count_stored_id_bytes(ids))
        batch = self.row_filter.filter_batch(batch) if self.row_filter else batch
        events = batch.events
        if events.operations is None:
            self._add_points(events.points, is_deleted=False)
            return
        checks_removals = self._checks_removals and self.incomplete_removal is None
        if checks_removals and (row := find_incomplete_removal(events)) is not None:
            self.incomplete_removal = batch.location, batch.lines[row]
        is_deletion = events.match_operation(Operation.DELETE)
        self._add_points(events.points[~is_deletion], is_deleted=False)
        self._add_points(events.points[is_deletion], is_deleted=True)
        if events.old_points is not None:
            self._add_points(events.old_points[events.match_operation(Operation.UPDATE)], is_deleted=True)

    @np.errstate(all="ignore")
    def compute_moments(self, subtracts_deletions: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's mean and standard deviation, both of shape (dim,).

        They describe the points that remain at the end if `subtracts_deletions`, and otherwise all inserted points.
        """
        count, total, squares = self._inserted_sums
        mean, variance = total / count, squares / count - (total / count) ** 2
        if subtracts_deletions and self.deleted_count:
            live_count, live_total, live_squares = self._inserted_sums - self._deleted_sums
            live_mean = live_total / live_count
            live_variance = live_squares / live_count - live_mean**2
            is_accurate = (live_count > 1) & (live_variance * live_count > 1e-12 * squares)
            mean, variance = (
                np.where(is_accurate, live_mean, mean),
                np.where(is_accurate, live_variance, variance),
            )
        deviation = np.where(self.minimum < self.maximum, np.sqrt(np.maximum(variance, 0)), 0)
        return np.nan_to_num(self._shift + mean), np.nan_to_num(deviation, posinf=0)

    def compute_median(self) -> np.ndarray:
        """Return the median of each inserted coordinate, shape (dim,). A large file is sampled uniformly."""
        columns = (column[~np.isnan(column)] for column in self._sample.T)
        return np.array([np.median(column) if len(column) else 0.0 for column in columns])

    @np.errstate(all="ignore")  # values that overflow are rejected later, with their line
    def _add_points(self, X: np.ndarray, is_deleted: bool) -> None:
        step = max(64, _VALUES_PER_STEP // self.dim)
        for start in range(0, len(X), step):
            # NumPy reduces contiguous rows much faster than strided columns.
            columns = X[start : start + step].T.astype(np.float64, order="C")
            counts = np.full(self.dim, columns.shape[1])
            if has_missing := not np.isfinite(columns.sum()):
                is_finite = np.isfinite(columns)
                is_usable = is_finite.any(axis=0) if self._includes_incomplete_rows else is_finite.all(axis=0)
                columns = np.where(is_finite, columns, np.nan)[:, is_usable]
                counts = is_finite[:, is_usable].sum(axis=1)
            if not columns.size:
                continue
            if is_deleted:
                self.deleted_count += columns.shape[1]
            else:
                self._update_value_properties(columns)
            if np.isnan(self._shift).any():
                self._shift = np.where(np.isnan(self._shift), np.fmin.reduce(columns, axis=1), self._shift)
            columns -= self._shift[:, None]
            if has_missing:
                columns[np.isnan(columns)] = 0
            sums = self._deleted_sums if is_deleted else self._inserted_sums
            sums += [counts, columns.sum(axis=1), np.einsum("ij,ij->i", columns, columns)]

    def _update_value_properties(self, columns: np.ndarray) -> None:
        """Update the range, the precision flags and the sample with the inserted `columns`, shape (dim, n)."""

        def is_unchanged(rounded: np.ndarray) -> bool:
            return np.array_equal(columns, rounded, equal_nan=self._includes_incomplete_rows)

        self.inserted_count += columns.shape[1]
        self.minimum = np.fmin(self.minimum, np.fmin.reduce(columns, axis=1))
        self.maximum = np.fmax(self.maximum, np.fmax.reduce(columns, axis=1))
        self.is_integral = self.is_integral and is_unchanged(np.floor(columns))
        self.has_six_decimals = self.has_six_decimals and self.dim > 1 and is_unchanged(np.round(columns, 6))
        if self.fits_float32:
            narrowed = columns.astype(np.float32)
            self.fits_float32 = is_unchanged(narrowed)
            self.uses_float32_precision = self.uses_float32_precision or bool(
                (narrowed.view(np.uint32) & 1).any()
            )
        if self.is_unit_length:
            self.is_unit_length = not (np.abs(np.linalg.norm(columns, axis=0) - 1) > 2e-3).any()
        if self._includes_incomplete_rows:
            self._sample = np.concatenate([self._sample, self._sample_rows(columns.T, self._sampling_rate)])
            if self._sample.size > _MAX_MEDIAN_VALUES:
                self._sample, self._sampling_rate = (
                    self._sample_rows(self._sample, 0.5),
                    self._sampling_rate / 2,
                )

    def _sample_rows(self, rows: np.ndarray, rate: float) -> np.ndarray:
        return rows[self._random.random(len(rows)) < rate]
