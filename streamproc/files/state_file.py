"""The file in which `cluster --state` keeps a Delta table's sketch between runs.

It is an uncompressed zip archive, which supplies the checksums, with two members:

    manifest.json   a `StateManifest`, whose field names are stored keys
    sketch          a serialized `Sketch` or `KeyedSketch`
"""

import zipfile
from pathlib import Path
from typing import Any

import msgspec

from sketches.atomic_file import open_atomic_file
from streamproc.errors import UserError

FORMAT_VERSION = 1
_MANIFEST_MEMBER, _SKETCH_MEMBER = "manifest.json", "sketch"


class _VersionedManifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class StateManifest(_VersionedManifest, frozen=True, kw_only=True):
    """What a sketch covers, and how it was built.

    Attributes:
        table_id: The id in the table's metadata. A table that is created again has another.
        table_version: The last version that the sketch includes.
        row_count: The number of rows in that version, or None if the log does not state it.
        column_types: The result of `DeltaInput.get_column_types`, for the columns that were read.
        options: The options that the user gave, by name.
        points: The `[points]` settings of the sketch.
    """

    table_id: str
    table_version: int
    row_count: int | None
    column_types: dict[str, str]
    options: dict[str, Any]
    points: dict[str, Any]


def save_state(path: Path, manifest: StateManifest, sketch: bytes) -> None:
    """Write the file atomically. It contains real points, so only its owner can read it."""
    try:
        with open_atomic_file(path.resolve(), 0o600) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MANIFEST_MEMBER, msgspec.json.encode(manifest))
            archive.writestr(_SKETCH_MEMBER, sketch)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}; choose another --state") from None


def load_state(path: Path) -> tuple[StateManifest, bytes]:
    """Return the manifest and the serialized sketch.

    Raises:
        UserError: If the file is unreadable, damaged, of another kind or of a newer format.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise zipfile.BadZipFile("it has a compressed member")
            text = archive.read(_MANIFEST_MEMBER)
            version = msgspec.json.decode(text, type=_VersionedManifest).format_version
            if version != FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, but this release reads format {FORMAT_VERSION}; upgrade streamproc"
                )
            return msgspec.json.decode(text, type=StateManifest), archive.read(_SKETCH_MEMBER)
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is damaged, or is not a state file ({error}); restore it, or choose another --state"
        ) from None
