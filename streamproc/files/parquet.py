"""The reader of Parquet files.

A few kilobytes of Parquet can decode to gigabytes. Text is therefore read as dictionaries and expanded in slices,
and the number of rows in a batch follows from the sizes in the file's metadata.
"""

from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa

from streamproc.files.arrow_tables import MAX_DECODED_BYTES, create_table_source, flatten_structs
from streamproc.files.columns import check_column_count
from streamproc.files.source import EmptyInputError, FileSource, ReadOptions, SourceLocation

_PROBE_ROWS = 8


class _BoundedReader:
    """Reads a Parquet file as flat tables whose size does not depend on how well the file is compressed."""

    def __init__(self, location: SourceLocation, stream: IO[bytes]) -> None:
        import pyarrow.parquet

        metadata = pyarrow.parquet.read_metadata(stream)
        check_column_count(location, metadata.num_columns)
        self._row_groups = [i for i in range(metadata.num_row_groups) if metadata.row_group(i).num_rows]
        if not self._row_groups:
            raise EmptyInputError(f"{location.file} has no rows")
        self._metadata = metadata
        self._leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
        text_leaves = {
            i: leaf.path for i, leaf in enumerate(self._leaves) if leaf.physical_type == "BYTE_ARRAY"
        }
        # Arrow cannot read the delta encodings as dictionaries.
        self._delta_paths = {
            path
            for group in map(metadata.row_group, self._row_groups)
            for index, path in text_leaves.items()
            if any(encoding.startswith("DELTA") for encoding in group.column(index).encodings)
        }
        self._dictionary_paths = set(text_leaves.values()) - self._delta_paths
        # With a buffer, a row group is read incrementally, however large it is.
        self._file = pyarrow.parquet.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=1 << 16,
            pre_buffer=False,
            read_dictionary=self._dictionary_paths,
        )

    def read_tables(self, names: Sequence[str] | None, max_rows: int) -> Iterator[pa.Table]:
        """Yield the columns `names`, or all columns, in tables of at most `max_rows` rows."""
        selected = set(names or ())
        leaves = {
            index: leaf.path
            for index, leaf in enumerate(self._leaves)
            if names is None
            or leaf.path in selected
            or leaf.path.rsplit(".", 2)[0] in selected  # x.list.element
        }
        row_count = max(1, min(max_rows, MAX_DECODED_BYTES // self._estimate_row_bytes(leaves)))
        # Arrow cannot join the dictionaries of two row groups inside a struct or a list.
        has_nested_text = any("." in path and path in self._dictionary_paths for path in leaves.values())
        for groups in [[group] for group in self._row_groups] if has_nested_text else [self._row_groups]:
            for batch in self._file.iter_batches(row_count, groups, names):
                yield flatten_structs(pa.Table.from_batches([batch]))

    def _estimate_row_bytes(self, leaves: dict[int, str]) -> int:
        row_bytes = 1
        # At most about 100,000 column chunks are examined.
        for index in self._row_groups[:: len(self._row_groups) * len(leaves) // 100_000 + 1]:
            group = self._metadata.row_group(index)
            sizes = (
                max(chunk.total_uncompressed_size, 8 * chunk.num_values)
                for chunk in map(group.column, leaves)
            )
            row_bytes = max(row_bytes, sum(sizes) // group.num_rows)
        if delta_paths := [path for path in leaves.values() if path in self._delta_paths]:
            probe = next(self._file.iter_batches(_PROBE_ROWS, self._row_groups, delta_paths))
            row_bytes += probe.nbytes // len(probe)
        return row_bytes


def read_parquet(location: SourceLocation, stream: IO[bytes], options: ReadOptions) -> FileSource:
    """Select columns from the first rows of the seekable `stream`, and return a source that reads it lazily."""
    return create_table_source(location, _BoundedReader(location, stream).read_tables, options)
