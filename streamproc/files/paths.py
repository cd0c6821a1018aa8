"""Opening an input: a file, standard input, a directory of part files, a Delta table, a glob, or several of these."""

import os
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import IO

from streamproc.errors import UserError
from streamproc.files.delta import DeltaInput, is_delta_table
from streamproc.files.format_detection import open_source
from streamproc.files.listing import STANDARD_INPUT, is_glob, list_parts
from streamproc.files.source import EmptyInputError, FileSource, ReadOptions, RowBatch

type InputPath = str | tuple[str, ...] | DeltaInput
# Takes an open stream, its name and its size if known. Returns the stream to read, which may report progress.
type StreamWrapper = Callable[[IO[bytes], str, int | None], IO[bytes]]


def can_reopen(path: InputPath) -> bool:
    """Return whether `path` can be read twice, unlike standard input or a pipe."""
    if isinstance(path, str):
        return path != STANDARD_INPUT and (os.path.isfile(path) or os.path.isdir(path) or is_glob(path))
    return isinstance(path, DeltaInput) or all(map(can_reopen, path))


@contextmanager
def open_path(
    path: InputPath, options: ReadOptions, wrap_stream: StreamWrapper | None = None
) -> Iterator[FileSource]:
    """Open the file, directory or glob `path`, or standard input if it is "-". Several paths are concatenated.

    Raises:
        UserError: If the input is unreadable, invalid or ambiguous. Iterating over its batches may raise too.
    """
    with ExitStack() as stack:
        if isinstance(path, DeltaInput):
            source = path.open_source(options)
        elif len(paths := (path,) if isinstance(path, str) else path) == 1 and _is_single_file(paths[0]):
            source = stack.enter_context(_open_file(paths[0], options, wrap_stream))
        else:
            source = stack.enter_context(_open_parts(paths, options, wrap_stream))
        if can_reopen(path):  # a read from a pipe may block, and would then delay an error or Ctrl-C
            source = replace(source, batches=stack.enter_context(closing(_prefetch_batches(source.batches))))
        yield source


def _is_single_file(path: str) -> bool:
    return path == STANDARD_INPUT or not (os.path.isdir(path) or is_glob(path))


def _prefetch_batches(batches: Iterator[RowBatch]) -> Generator[RowBatch]:
    """Yield `batches`, and parse the next one on a second thread while the caller processes the current one."""
    with ThreadPoolExecutor(1, "streamproc-reader") as executor:
        upcoming = executor.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = executor.submit(next, batches, None)
            yield batch


@contextmanager
def _open_file(path: str, options: ReadOptions, wrap_stream: StreamWrapper | None) -> Iterator[FileSource]:
    if is_delta_table(path):
        yield DeltaInput.load(path).open_source(options)
        return
    name = "standard input" if path == STANDARD_INPUT else path
    with ExitStack() as stack:
        try:
            stream: IO[bytes] = (
                sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(open(path, "rb"))
            )
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}") from None
        if wrap_stream:
            stream = wrap_stream(stream, name, os.path.getsize(path) if can_reopen(path) else None)
        yield stack.enter_context(open_source(stream, name, options))


@contextmanager
def _open_parts(
    paths: tuple[str, ...], options: ReadOptions, wrap_stream: StreamWrapper | None
) -> Iterator[FileSource]:
    """Concatenate the files in and under `paths`. The first one that has rows decides the columns."""
    values_by_part = list_parts(paths)
    input_name = paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")

    def generate_parts() -> Generator[FileSource]:
        first_schema = None
        for part_path, partition_values in values_by_part.items():
            part_options = replace(options, partition_values=partition_values)
            if first_schema is not None:
                columns = (first_schema.vector,) if first_schema.vector else first_schema.columns
                part_options = replace(part_options, columns=columns or options.columns, dim=first_schema.dim)
            with ExitStack() as stack:
                try:
                    part = stack.enter_context(_open_file(part_path, part_options, wrap_stream))
                except EmptyInputError:
                    continue
                yield part
            first_schema = first_schema or part.schema

    def generate_batches(first: FileSource, others: Iterator[FileSource]) -> Iterator[RowBatch]:
        yield from first.batches
        for part in others:
            if differences := [
                name for name, value in vars(part.schema).items() if value != vars(first.schema)[name]
            ]:
                raise UserError(
                    f"{part.name} and {first.name} differ in {', '.join(differences)}; "
                    "give every file the same columns and types"
                )
            yield from part.batches

    with closing(generate_parts()) as parts:
        if (first := next(parts, None)) is None:
            raise EmptyInputError(f"there are no rows in the files of {input_name}; name another input")
        yield FileSource(input_name, first.schema, first.notes, generate_batches(first, parts))
