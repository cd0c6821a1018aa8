"""Detection of a file's format. The content decides, since standard input has no suffix."""

import codecs
import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Buffer, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, cast

import pyarrow as pa

from streamproc.errors import UserError
from streamproc.files.arrays import VECS_DTYPES, read_npy, read_vecs
from streamproc.files.blocks import read_blocks, read_first_block
from streamproc.files.csv import read_csv
from streamproc.files.json_lines import read_json_lines
from streamproc.files.parquet import read_parquet
from streamproc.files.source import EmptyInputError, FileSource, ReadOptions, RowBatch, SourceLocation

_SUPPORTED_FORMATS = "CSV or JSON Lines in UTF-8, Parquet, .npy, or a file named .fvecs, .ivecs or .bvecs"
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": "a zip archive, such as an Excel workbook or .npz",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, and not with gzip",
    rb"ARROW1": "an Arrow or Feather file",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format 3": "an SQLite database or a GeoPackage",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "HTML or XML",
    rb"[-+]?[\d.]+( \d+:[-+\d.eE]+)+ ?\r?\n[-+]?[\d.]+ \d+:": "a sparse matrix in LIBSVM format",
    rb"%%MatrixMarket": "a sparse matrix in Matrix Market format",
}
# A comment or a bracket may precede the first object. The JSON reader then reports that line.
_JSON_START = re.compile(rb"\s*(\{|\[\s*[\[{]|\[[^\n]*\d\]\n|[#/`].*\n\{)")
_PREFIX_BYTES = 1000


@contextmanager
def open_source(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[FileSource]:
    """Open the file in `stream`, which may be gzipped and need not be seekable. Messages call it `name`.

    Raises:
        UserError: If the file is unreadable, invalid or ambiguous. Iterating over its batches may raise too.
    """
    with ExitStack() as stack:
        with _translate_read_errors(name):
            source = _dispatch_format(stream, name, options, stack)

        def generate_batches() -> Iterator[RowBatch]:
            with _translate_read_errors(name):
                yield from source.batches

        yield replace(source, batches=generate_batches())


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeDecodeError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{name} cannot be read: {error}. If it is damaged, copy or save it again") from None


def _dispatch_format(stream: IO[bytes], name: str, options: ReadOptions, stack: ExitStack) -> FileSource:
    is_seekable = stream.seekable() and stream.tell() == 0
    prefix, stream = _peek_prefix(stream, is_seekable)
    if prefix.startswith(b"\x1f\x8b"):
        is_seekable = False
        prefix, stream = _peek_prefix(
            cast("IO[bytes]", gzip.GzipFile(fileobj=stream, mode="rb")), is_seekable
        )
    if prefix.startswith((b"PAR1\x15", b"\x93NUMPY")) or re.match(rb"PAR1.*PAR1\Z", prefix, re.DOTALL):
        if not is_seekable:
            copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        read_file = read_parquet if prefix.startswith(b"PAR1") else read_npy
        return read_file(SourceLocation(name, "row"), stream, options)
    # These formats have no signature, so only the suffix identifies them.
    if prefix and (suffix := os.path.splitext(name.lower().removesuffix(".gz"))[1]) in VECS_DTYPES:
        dim = int.from_bytes(prefix[:4], "little", signed=True)
        return read_vecs(SourceLocation(name, "row"), stream, dim, VECS_DTYPES[suffix], options)
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, prefix):
            raise UserError(f"{name} is {description}; save its table as {_SUPPORTED_FORMATS}")
    return _read_text(SourceLocation(name), prefix, stream, options)


def _read_text(
    location: SourceLocation, prefix: bytes, stream: IO[bytes], options: ReadOptions
) -> FileSource:
    # Excel's "Unicode text" and PowerShell's > write UTF-16. The byte order mark of UTF-32 starts the same way.
    if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not prefix.startswith(
        codecs.BOM_UTF32_LE
    ):
        stream = io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), "utf-16", "utf-8"))
    elif prefix.count(b"\0") > len(prefix) // 10 or b"\0\0" in prefix[:8]:
        raise UserError(f"{location.file} is not UTF-8 text; save it as {_SUPPORTED_FORMATS}")
    blocks = read_blocks(stream, location)
    first_block = read_first_block(blocks)
    if not first_block.line_count:
        raise EmptyInputError(f"{location.file} is empty")
    read_file = read_json_lines if _JSON_START.match(first_block.data) else read_csv
    return read_file(location, first_block, blocks, options)


def _peek_prefix(stream: IO[bytes], is_seekable: bool) -> tuple[bytes, IO[bytes]]:
    """Return the first bytes of `stream`, and a stream that still starts with them."""
    prefix = stream.read(_PREFIX_BYTES)
    if is_seekable:
        stream.seek(0)
        return prefix, stream
    return prefix, io.BufferedReader(_PrefixedStream(prefix, cast("io.BufferedIOBase", stream)))


class _PrefixedStream(io.RawIOBase):
    """A stream of `prefix` followed by the rest of `stream`."""

    def __init__(self, prefix: bytes, stream: io.BufferedIOBase) -> None:
        self._prefix, self._stream = io.BytesIO(prefix), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        return self._prefix.readinto(buffer) or self._stream.readinto(buffer)
