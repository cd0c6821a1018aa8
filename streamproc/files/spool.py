"""A temporary file of parsed batches in Arrow's IPC format, so that a second pass need not parse them again."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamproc.batches import EventBatch, build_point_column
from streamproc.errors import UserError
from streamproc.files.source import RowBatch, SourceLocation

_ARROW_FIELDS = ("ids", "groups", "old_groups", "partition_keys", "old_partition_keys", "raw_fields")


class _SpoolEntry(NamedTuple):
    location: SourceLocation
    lines: range | None  # None if they are not consecutive, and so are stored in the file
    offset: int
    byte_count: int


class Spool:
    """Stores batches until they exceed `max_bytes` or the disk. Then it discards them and clears `is_complete`."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._max_bytes = max_bytes
        self._entries: list[_SpoolEntry] = []
        self.is_complete = True

    def __len__(self) -> int:
        return len(self._entries)

    def close(self) -> None:
        """Delete the temporary file."""
        with suppress(OSError):  # flushing fails again if the disk is full
            self._file.close()

    def record_batches(self, batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
        """Yield `batches`, and store each.

        Raises:
            UserError: If `max_bytes` is infinite and the file cannot be written.
        """
        for batch in batches:
            if self.is_complete and not self._write_batch(batch):
                self.is_complete = False
                self.close()
            yield batch

    def replay_batches(self) -> Iterator[RowBatch]:
        """Yield the stored batches in order. Requires `is_complete`."""
        for location, lines, offset, byte_count in self._entries:
            self._file.seek(offset)
            stored = pa.ipc.open_stream(self._file.read(byte_count)).read_next_batch()
            columns = {name: _restore_column(name, stored[name]) for name in stored.column_names}
            yield RowBatch(location, columns.pop("lines", lines), EventBatch(**columns))

    def _write_batch(self, batch: RowBatch) -> bool:
        """Append `batch`, and return whether it fits."""
        lines = batch.lines if isinstance(batch.lines, range) else None
        columns = vars(batch.events) | {"lines": batch.lines if lines is None else None}
        stored = pa.record_batch(
            {name: _store_column(column) for name, column in columns.items() if column is not None}
        )
        offset = self._file.tell()
        if offset + stored.nbytes > self._max_bytes:
            return False
        try:
            with pa.ipc.new_stream(self._file, stored.schema) as writer:
                writer.write_batch(stored)
            self._file.flush()
        except OSError as error:
            if self._max_bytes < math.inf:
                return False
            raise UserError(
                f"the input cannot be kept in a temporary file: {error.strerror}; point TMPDIR to a larger disk"
            ) from None
        self._entries.append(_SpoolEntry(batch.location, lines, offset, self._file.tell() - offset))
        return True


def _store_column(column: np.ndarray | pa.Array) -> np.ndarray | pa.Array:
    if not isinstance(column, np.ndarray) or column.ndim == 1:
        return column
    if column.dtype == bool:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    return build_point_column(column)


def _restore_column(name: str, column: pa.Array) -> pa.Array:
    if name in _ARROW_FIELDS:
        return column
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)  # booleans are bit-packed
