"""The output files that users name on the command line: their options, and how they are opened."""

import os
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import click

from sketches.atomic_file import open_atomic_file


def create_output_option(name: str, description: str, metavar: str = "FILE") -> Callable:
    """Return an option for a file to write. Its directory is checked before the command starts its work."""
    path_type = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)
    return click.option(name, type=path_type, metavar=metavar, callback=_check_writable, help=description)


def _check_writable(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if (
        path is not None
        and not path.exists()
        and not (path.parent.is_dir() and os.access(path.parent, os.W_OK))
    ):
        raise click.BadParameter(f"{path} cannot be written; choose a directory that exists and is writable")
    return path


def open_output_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open `path` for writing. A regular file is replaced only on success, and keeps restrictive permissions.

    A symbolic link is followed, and a pipe or a device is written directly.

    Raises:
        OSError: If the file cannot be written.
    """
    if not path.exists():
        return open_atomic_file(path.resolve())
    return (
        open_atomic_file(path.resolve(), stat.S_IMODE(path.stat().st_mode))
        if path.is_file()
        else path.open("wb")
    )
