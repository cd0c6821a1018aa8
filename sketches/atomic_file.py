"""Atomic and durable replacement of a file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def open_atomic_file(path: str | os.PathLike[str], permissions: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the `with` block ends without an exception.

    The file and its directory are synchronised to disk, so after a crash `path` holds either the old or the
    new contents. A killed process can leave a file whose name ends in `PARTIAL_SUFFIX`.

    Args:
        path: The file to create or replace.
        permissions: The mode of the new file, before the umask is applied.

    Raises:
        OSError: The file cannot be written. An existing file at `path` is unchanged.
    """
    path = Path(path)
    partial_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(partial_path, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    if os.name != "posix":  # Windows cannot open a directory
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
