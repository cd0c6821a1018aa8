"""What a command asks of the modules that sketch and cluster a file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from streamproc.config import Config
from streamproc.files.inference import SettingOverrides
from streamproc.files.paths import InputPath
from streamproc.files.source import FileSource, ReadOptions
from streamproc.protocol import QueryOptions


@dataclass(frozen=True)
class FileClusteringRequest:
    """A file and the query to answer about it.

    Attributes:
        point_files: Paths for the query's `centers`, `fixed` and `candidates`, read once the columns are known.
        summary_method: An insert-only summary to use instead of the sketch.
        requires_geographic_columns: Whether to fail before sketching if the points have no longitude and latitude.
        config: A stream whose settings to use. Nothing is then inferred, and `overrides` are ignored.
        state_path: The file that keeps the sketch of a Delta table between runs.
        sketch_path: The file to which the sketch is saved.
    """

    path: InputPath
    read_options: ReadOptions
    overrides: SettingOverrides
    query: QueryOptions
    point_files: Mapping[str, str]
    summary_method: str | None = None
    requires_geographic_columns: bool = False
    config: Config | None = None
    state_path: Path | None = None
    sketch_path: Path | None = None


class ProgressReporter(Protocol):
    """The user interface of a request."""

    def open_input(self, path: InputPath, options: ReadOptions) -> AbstractContextManager[FileSource]:
        """Open `path` as `open_path` does."""

    def print_notes(self, notes: Iterable[str]) -> None:
        """Show sentences about how the file was interpreted."""

    def track_progress[T](self, items: Iterable[T], count: int, description: str) -> Iterator[T]:
        """Yield the `count` `items`."""
