"""The reader of Delta Lake tables: the rows of one version, or the change feed between two versions."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from sketches.change_feed import CHANGE_TYPE_COLUMN
from streamproc.errors import UserError
from streamproc.files.arrow_tables import create_table_source, flatten_structs
from streamproc.files.source import FileSource, ReadOptions, SourceLocation

if TYPE_CHECKING:
    from deltalake import DeltaTable

DELTA_LOG = "_delta_log"


def is_delta_table(path: str | Path) -> bool:
    """Return whether `path` is the root directory of a Delta table."""
    return os.path.isdir(os.path.join(path, DELTA_LOG))


@dataclass(frozen=True)
class DeltaInput:
    """A table at a fixed version, so that every pass reads the same rows.

    Attributes:
        first_version: If set, the input is the change feed from this version on, instead of the table's rows.
    """

    path: str
    table: DeltaTable
    first_version: int | None = None

    @classmethod
    def load(cls, path: str) -> DeltaInput:
        """Return the latest version of the table at `path`. Raises `UserError` if its log is unreadable."""
        try:
            from deltalake import DeltaTable
        except ImportError:
            raise UserError(
                f"{path} is a Delta Lake table; to read it, run `pip install '.[delta]'` in the streamproc checkout"
            ) from None
        with _translate_errors(f"the log of the Delta Lake table {path}"):
            return cls(path, DeltaTable(os.path.abspath(path)))

    def open_source(self, options: ReadOptions) -> FileSource:
        """Return a source that reads lazily. Raises `UserError`, as may its batches, if a file is unreadable."""
        source = create_table_source(SourceLocation(self._name, "row"), self._read_tables, options)
        return replace(source, schema=replace(source.schema, has_row_order=False))

    def count_rows(self) -> int | None:
        """Return the number of rows according to the log, or None if it lacks the statistics of a file."""
        row_counts = pa.table(self.table.get_add_actions())["num_records"]
        return None if row_counts.null_count else self.table.count()

    def get_column_types(self) -> dict[str, str]:
        """Return each top-level column's type, as the JSON of Delta's schema."""
        fields = json.loads(self.table.schema().to_json())["fields"]
        return {field["name"]: json.dumps(field["type"]) for field in fields}

    @property
    def _name(self) -> str:
        if self.first_version is None:
            return self.path
        return f"the change feed of {self.path} from version {self.first_version} to {self.table.version()}"

    def _read_tables(self, names: Sequence[str] | None, max_rows: int) -> Iterator[pa.Table]:
        columns = None
        if names is not None:
            available = [*self.get_column_types(), CHANGE_TYPE_COLUMN]
            columns = list(dict.fromkeys(find_top_level_column(name, available) for name in names))
        # With one partition the order of the rows is repeatable, and so are the settings inferred from them.
        session = {"datafusion.execution.batch_size": max_rows, "datafusion.execution.target_partitions": 1}
        with _translate_errors(self._name):
            if self.first_version is None:
                stream = self.table.scan(columns, session_config=session)
            else:
                # Unlike `scan`, this parses each name as an SQL identifier.
                columns = columns and ['"' + name.replace('"', '""') + '"' for name in columns]
                stream = self.table.load_cdf(
                    self.first_version, self.table.version(), columns=columns, session_config=session
                )
            for batch in pa.RecordBatchReader.from_stream(stream):
                if len(batch):
                    yield _replace_view_types(flatten_structs(pa.Table.from_batches([batch])))


def find_top_level_column(name: str, column_names: Sequence[str]) -> str:
    """Return the one of `column_names` that is called `name`, or that has the struct field `name`."""
    return max((each for each in column_names if f"{name}.".startswith(f"{each}.")), key=len)


def _replace_view_types(table: pa.Table) -> pa.Table:
    """Return `table` with plain text and binary columns. Many of Arrow's functions do not take views."""
    plain_types = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    return table.cast(
        pa.schema([each.with_type(plain_types.get(each.type, each.type)) for each in table.schema])
    )


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, OSError, pa.ArrowException) as error:
        raise UserError(f"{name} cannot be read: {str(error).strip()}") from None
