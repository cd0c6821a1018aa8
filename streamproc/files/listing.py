"""Expansion of globs and directories to the parts of an input, with the partition values in their paths."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from streamproc.column_names import format_names
from streamproc.errors import UserError
from streamproc.files.delta import DELTA_LOG, is_delta_table

STANDARD_INPUT = "-"
# The data files of these tables include deleted and replaced rows, which only their metadata identifies.
_UNSUPPORTED_TABLES = {"metadata/*.metadata.json": "an Iceberg", ".hoodie": "a Hudi"}

type PartitionValues = dict[str, str | None]


def is_glob(path: str) -> bool:
    """Return whether `path` has wildcards, and is not the name of a file."""
    return glob.escape(path) != path and not os.path.exists(path)


def list_parts(paths: Sequence[str]) -> dict[str, PartitionValues]:
    """Return the files and Delta tables in and under `paths`, in reading order, with their partition values.

    Raises:
        UserError: If a glob matches nothing, a file is named twice or belongs to a table, or a directory is
            unreadable or holds several kinds of files.
    """
    parts: list[Path] = []
    for path in paths:
        matches = _expand_glob(path) if is_glob(path) else [Path(path)]
        # A recursive glob matches both a directory and its contents.
        parts += dict.fromkeys(part for match in matches for part in _list_directory(match))
    resolved_parts: set[Path] = set()
    for part in parts:
        if (resolved := part.resolve()) in resolved_parts:
            raise UserError(f"{part} is named twice, so its rows would count twice; name it once")
        resolved_parts.add(resolved)
    _reject_table_files(resolved_parts)
    root = os.path.commonpath([os.path.abspath(_get_fixed_prefix(path)) for path in paths])
    directories = {part.parent: Path(os.path.relpath(part.parent, root)) for part in parts}
    values = _parse_partition_values(directories.values())
    return {str(part): values[directories[part.parent]] for part in parts}


def protect_inputs(output: Path, option: str, paths: Iterable[str]) -> None:
    """Raise `UserError` if `output`, the value of `option`, is one of the input `paths` or is under one."""
    for path in paths:
        for match in _expand_glob(path) if is_glob(path) else [] if path == STANDARD_INPUT else [Path(path)]:
            if output.exists() and output.samefile(match):
                raise UserError(f"{option} would overwrite the input {output}; choose another {option}")
            if output.resolve().is_relative_to(match.resolve()):
                raise UserError(f"{output} is inside the input directory {match}; choose another {option}")


def _get_fixed_prefix(path: str) -> Path:
    """Return `path`, or the components of a glob before its first wildcard."""
    if not is_glob(path):
        return Path(path)
    return Path(*takewhile(lambda name: glob.escape(name) == name, Path(path).parts))


def _is_data(name: str) -> bool:
    return "=" in name or not name.startswith(("_", "."))  # not _SUCCESS, _temporary or a checksum


def _sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort by name, with the numbers in the names in numeric order."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def _expand_glob(pattern: str) -> list[Path]:
    # A wildcard skips what a directory's listing skips, unless the pattern spells out the leading _ or dot.
    named_count = sum(not _is_data(name) for name in Path(pattern).parts)
    matches = [
        path
        for path in map(Path, glob.iglob(pattern, recursive=True))
        if sum(not _is_data(name) for name in path.parts) <= named_count
    ]
    if not matches:
        raise UserError(f"no file matches {pattern}; correct the pattern")
    return _sort_paths(matches)


def _list_directory(directory: Path) -> list[Path]:
    """Return the data files and Delta tables under `directory`, or the path itself if it is a file."""
    if str(directory) == STANDARD_INPUT or not directory.is_dir():
        return [directory]

    def raise_error(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}")

    paths = []
    for parent, subdirectories, names in directory.walk(on_error=raise_error):
        if is_delta_table(parent):
            paths.append(parent)
            subdirectories.clear()
        else:
            subdirectories[:] = filter(_is_data, subdirectories)
            paths += [parent / name for name in names if _is_data(name)]
    suffixes = sorted({Path(path.name.removesuffix(".gz")).suffix or "no suffix" for path in paths})
    if len(suffixes) > 1:
        _reject_table_files(path.resolve() for path in paths)  # a more specific message
        raise UserError(
            f"{directory} holds several kinds of files ({format_names(suffixes)}); "
            "name one file, a glob, or a directory that holds only the parts of one table"
        )
    return _sort_paths(paths)


def _reject_table_files(paths: Iterable[Path]) -> None:
    """Raise `UserError` if one of the absolute `paths` is inside a table whose metadata says which rows are live."""
    parents = {path.parent for path in paths}
    for directory in sorted(parents.union(*(parent.parents for parent in parents))):
        if is_delta_table(directory):
            raise UserError(
                f"{directory} is a Delta Lake table, whose files also hold deleted rows; name the directory that "
                f"contains {DELTA_LOG}, and select rows with --where"
            )
        for pattern, table_format in _UNSUPPORTED_TABLES.items():
            if any(directory.glob(pattern)):
                raise UserError(
                    f"{directory} is {table_format} table, whose files also hold deleted rows; "
                    "export its current rows or its change feed to Parquet"
                )


def _parse_partition_values(directories: Iterable[Path]) -> dict[Path, PartitionValues]:
    """Return the values in each directory's Hive-style components. A key that only others have is None."""
    components = {
        directory: [name for name in directory.parts if name.find("=") > 0] for directory in directories
    }
    keys = dict.fromkeys(name.partition("=")[0] for names in components.values() for name in names)
    if not keys:
        return {directory: {} for directory in components}
    from pyarrow import dataset

    # Values stay text, since inferred types would turn the code 007 into 7.
    schema = pa.schema(dict.fromkeys(map(unquote, keys), pa.string()))
    partitioning, values = dataset.HivePartitioning(schema), {}
    for directory, names in components.items():
        try:
            parsed = dataset.get_partition_keys(partitioning.parse("/".join(names) + "/"))
        except (pa.ArrowException, UnicodeError) as error:
            raise UserError(f"the partition {directory} cannot be parsed: {error}; rename it") from None
        values[directory] = dict.fromkeys(schema.names) | parsed
    return values
