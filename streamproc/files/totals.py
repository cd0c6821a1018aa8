"""Detection of a spreadsheet's row of totals, which would be a distant point with a cluster of its own."""

from collections.abc import Iterable, Iterator

import numpy as np

from streamproc.files.blocks import TextBlock, decode_text
from streamproc.files.source import RowBatch, SourceLocation

_REASON = "this looks like a row of totals and not a point; remove it"
_TOTAL_LABELS = {"total", "totals", "grand total", "sum"}
_MEAN_LABELS = {"average", "mean"}
_TRAILING_ROWS = 5  # notes and other statistics may follow the totals
_MIN_SUMMED_ROWS = 8


def reject_labeled_totals(location: SourceLocation, block: TextBlock, delimiter: str) -> None:
    """Raise `UserError` if the last row of `block` has a label such as "Total" that no other row has."""
    data = block.data
    padding, end = f"\n {delimiter}".encode(), len(data) - 1
    if (
        end < 1 or data[end - 1] in padding
    ):  # otherwise only the line feed follows, and the block need not be copied
        end = len(data.rstrip(padding))
    start = data.rfind(b"\n", 0, end) + 1
    for index, cell in enumerate(data[start:end].split(delimiter.encode())):
        label = decode_text(cell).strip('" :').lower()
        if (label in _TOTAL_LABELS or (index == 0 and label in _MEAN_LABELS)) and data.count(cell) == 1:
            raise location.create_error(block.lines[data.count(b"\n", 0, start)], _REASON)


def reject_sum_rows(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """Yield `batches`, and raise `UserError` at a leading or trailing row that is the sum of the others."""
    totals, row_count = 0.0, 0
    for batch in batches:
        X = batch.events.points
        with np.errstate(all="ignore"):
            sums = np.einsum("ij->j", X)
            totals = totals + (np.nansum(X, axis=0) if np.isnan(sums).any() else sums)
            row_count += len(X)
            if batch.events.operations is None and row_count > _MIN_SUMMED_ROWS:
                for row in range(max(0, len(X) - _TRAILING_ROWS), len(X)):
                    if _is_sum(X[row], totals - np.nansum(X[row:], axis=0), X[:row]):
                        raise batch.create_error(row, _REASON)
                if row_count == len(X) and _is_sum(X[0], totals - X[0], X[1:]):
                    raise batch.create_error(0, _REASON)
        yield batch


def _is_sum(row: np.ndarray, sums: np.ndarray, other_rows: np.ndarray) -> bool:
    """Return whether `row` equals `sums`, and far exceeds `other_rows`, in at least half of its columns.

    The remaining columns may hold a mean.
    """
    equal_columns = np.flatnonzero(np.abs(row - sums) < 1e-3 * np.abs(row))  # cells may be rounded
    required_count = np.isfinite(row).sum() / 2
    if not 0 < required_count <= len(equal_columns):
        return False
    largest = np.fmax.reduce(np.abs(other_rows[:, equal_columns]), axis=0, initial=0)
    return bool(np.count_nonzero(np.abs(row[equal_columns]) > 2 * largest) >= required_count)
