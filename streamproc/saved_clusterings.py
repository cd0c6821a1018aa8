"""Reading of saved clusterings: the output of `--json`, or a file from `Clustering.save`."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

from streamproc.errors import UserError
from streamproc.protocol import Clustering, decode_clustering

_SIGNATURE_BYTES = 4096  # the JSON has the key `cost_interval` within this many bytes
_ZIP_SIGNATURE = b"PK\x03\x04"


def is_saved_clustering(path: str | Path) -> bool:
    """Return whether the file starts like a saved clustering. Raises `UserError` if it is unreadable."""
    start = _read_bytes(path, _SIGNATURE_BYTES)
    return b"centers.npy" in start if start.startswith(_ZIP_SIGNATURE) else b'"cost_interval"' in start


def load_clusterings(path: str | Path) -> dict[str | None, Clustering]:
    """Return the last clustering of each key. The only key is None if the clusterings have no keys.

    JSON may be compact or indented, and may have a byte order mark, as PowerShell writes.

    Raises:
        UserError: If the file is unreadable or is not a clustering.
    """
    if Path(path).is_file() and _read_bytes(path, len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE:
        return {None: _load_library_file(Path(path))}
    text = _read_bytes(path)
    if (encoding := json.detect_encoding(text)) != "utf-8":
        text = text.decode(encoding, errors="replace").encode()
    text = text.strip()
    last_line = text.rpartition(b"\n")[2]
    try:
        if not last_line.startswith(b"{"):  # indented, so only a top-level object starts a line
            documents = re.split(rb"\n(?=\{)", text)
        else:
            documents = [line for line in text.splitlines() if line.strip()]
        last = decode_clustering(documents[-1])
        if last.key is None:
            return {None: last}
        return {record.key: record for record in map(decode_clustering, documents)}
    except UserError as error:
        raise UserError(f"{path}: {error}; save one with --json") from None


def _load_library_file(path: Path) -> Clustering:
    from sketches import Clustering as SolverResult  # loads numba
    from sketches.errors import CorruptDataError
    from streamproc.results.records import build_file_record

    try:
        return build_file_record(SolverResult.load(path), datetime.fromtimestamp(path.stat().st_mtime, UTC))
    except CorruptDataError as error:
        raise UserError(str(error)) from None


def _read_bytes(path: str | Path, byte_count: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(byte_count)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
