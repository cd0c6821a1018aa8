"""The types that the readers of all file formats share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from sketches.geography import is_latitude_first
from streamproc.batches import EventBatch
from streamproc.column_names import normalize_name
from streamproc.conditions import Condition
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.files.operation_formats import EVENT_FORMAT, OperationFormat

SAMPLE_ROWS = 1000  # the rows that decide which columns are coordinates
# A short row can stand for a wide point, if it is sparse or missing, so the text's size does not bound a batch.
MAX_BATCH_VALUES = 1 << 22

type LineNumbers = range | np.ndarray


class EmptyInputError(UserError):
    """A file has no rows. This is an error unless the file is one part of a directory."""


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows about a file. Whatever is None is inferred.

    Attributes:
        columns: The coordinates, by name or by number from 1.
        configured_columns: The coordinates of a stream or clustering. They are ignored if the file has no header,
            or lacks them and has a column of lists.
        id, weight, group: The columns with these roles.
        decimal: The decimal mark, "." or ",".
        dim: The stream's dimension, which a file that only deletes by id does not reveal.
        keeps_invalid_rows: Whether to keep empty rows, and to read a word among numbers as infinity.
        header: Whether a CSV file has a header.
        key_by, timestamp, where, delete_when: Their columns are read into `EventBatch.raw_fields`.
        partition_values: The values in the names of the file's directories, as in city=Berlin. Each is a further
            column, unless the file has one of that name.
    """

    columns: Sequence[str] | None = None
    configured_columns: Sequence[str] | None = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    decimal: str | None = None
    dim: int | None = None
    keeps_invalid_rows: bool = False
    header: bool | None = None
    key_by: str | None = None
    timestamp: str | None = None
    where: Mapping[str, Condition] = field(default_factory=dict)
    delete_when: Mapping[str, Condition] = field(default_factory=dict)
    partition_values: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def extra_fields(self) -> tuple[str, ...]:
        """The distinct columns that `key_by`, `timestamp` and the rules read."""
        return tuple(
            dict.fromkeys(filter(None, (self.key_by, self.timestamp, *self.where, *self.delete_when)))
        )

    @property
    def range_fields(self) -> set[str]:
        """The columns that a rule compares with numeric bounds."""
        conditions = (*self.where.items(), *self.delete_when.items())
        return {path for path, condition in conditions if isinstance(condition, dict)}

    @classmethod
    def from_config(
        cls,
        config: Config,
        columns: Sequence[str] | None = None,
        id: str | None = None,
        decimal: str | None = None,
        header: bool | None = None,
    ) -> ReadOptions:
        """Return the options for reading events of the stream `config`. The other arguments override it."""
        points, records = config.points, config.records
        configured = (points.vector,) if points.vector else points.columns
        return cls(
            columns,
            configured,
            id or records.id,
            points.weight,
            points.group,
            decimal,
            points.dim,
            header=header,
            key_by=config.key_by,
            timestamp=records.timestamp,
            where=records.where,
            delete_when=records.delete_when,
        )


class SourceLocation(NamedTuple):
    """A file's name for messages, and whether its positions are lines or rows."""

    file: str
    unit: Literal["line", "row"] = "line"

    def create_error(self, number: int, reason: str) -> UserError:
        """Return an error for the line or row `number`, counted from 1."""
        return UserError(f"{self.file}, {self.unit} {number}: {reason}")


class RowBatch(NamedTuple):
    """Rows as a file states them, not yet validated. `lines` holds the line or row on which each starts."""

    location: SourceLocation
    lines: LineNumbers
    events: EventBatch

    def create_error(self, row: int, reason: str) -> UserError:
        """Return an error for the event at index `row`."""
        return self.location.create_error(self.lines[row], reason)


@dataclass(frozen=True)
class SourceSchema:
    """The selected columns, spelled as in the file.

    Attributes:
        dim: The number of coordinates.
        columns: The coordinates' names, or None if they have none.
        vector: The column that holds complete points, if there is one.
        id, weight, group: The columns with these roles.
        dtype: The coordinates' type, in formats that declare one.
        is_geometry: Whether the points are geometries, whose coordinates are x (longitude), then y (latitude).
        operation_format: How the file marks insertions and deletions.
        extra_columns: The column of each of `ReadOptions.extra_fields`.
        has_row_order: Whether the order of the rows is defined. In a Delta table it is not.
    """

    dim: int
    columns: tuple[str, ...] | None = None
    vector: str | None = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    dtype: str = "float64"
    is_geometry: bool = False
    operation_format: OperationFormat = EVENT_FORMAT
    extra_columns: Mapping[str, str] = field(default_factory=dict)
    has_row_order: bool = True

    @property
    def used_columns(self) -> list[str]:
        """The columns that have a role, other than the operation."""
        names = (
            *(self.columns or ()),
            self.vector,
            self.id,
            self.weight,
            self.group,
            *self.extra_columns.values(),
        )
        return [name for name in names if name is not None]

    def find_coordinate_order(
        self, columns: Sequence[str] | None, metric: str, latitude_first: bool = False
    ) -> list[int] | None:
        """Return the index in this file of each coordinate of a stream or clustering, or None to go by position.

        Args:
            columns: The names of the target's coordinates, if they have any.
            metric: The target's metric. Haversine points are longitude, then latitude.
            latitude_first: Whether the target expects unnamed coordinates to start with the latitude.
        """
        indices = {normalize_name(name): index for index, name in enumerate(self.columns or ())}
        names = list(map(normalize_name, columns or ()))
        if names and len(set(names)) == len(names) and all(name in indices for name in names):
            order = [indices[name] for name in names]
            return None if order == list(range(self.dim)) else order
        if metric != "haversine" or self.dim != 2 or self.is_geometry:
            return None
        if self.columns and (is_latitude_first(self.columns) or is_latitude_first(self.columns[::-1])):
            latitude_first = is_latitude_first(self.columns)
        return [1, 0] if latitude_first else None


@dataclass(frozen=True)
class FileSource:
    """An open file or directory. `notes` tell the user which lines and columns are skipped."""

    name: str
    schema: SourceSchema
    notes: list[str]
    batches: Iterator[RowBatch]
