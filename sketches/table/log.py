"""The index on disk: an append-only log of fixed-width records in SQLite, with many records per row.

A record is a row of 64-bit words: the tag, the check word (whose lowest bit marks a deletion) and the payload.
Its position is its sequence number in the log. With one SQLite row per id, every random id would rewrite a page
of the B-tree. Here all writes go to the end, except erasure. An erased record is a deletion of tag 0, which no
id has.

Format 2 adds words after the payload, the `expiry` row and the `partition_keys` table. A log without such words is
written in format 1.
"""

import itertools
import json
import secrets
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sketches.errors import CorruptDataError, InvalidInputError
from sketches.table.hash_index import DELETED

VERSION = 2
MIN_TIME = -(2**61)  # earlier than any timestamp
_APPLICATION_ID = int.from_bytes(b"SkTb")
_BLOCK_BYTES = 4040  # fits in one page, so that reading a record takes one disk read
_SCAN_BYTES = 1 << 21
_CACHE_KB = 32 << 10
_JOURNAL_BYTES = 64 << 20  # a larger journal is truncated after its commit

_COLUMNS_KEY = "columns of the first frame"
_EXTRA_WORDS_KEY = "extra words"
# The settings that are omitted at these defaults, because the first indexes did not have them.
_OPTIONAL_SETTINGS = {_EXTRA_WORDS_KEY: [], "store_ids": 0, "compact": False}
_MIN_RECORDS_PER_BLOCK_READ = (
    4  # from this many on, reading a whole block is faster than extracting each record
)
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "PRAGMA user_version = 1",
    "CREATE TABLE blocks (number INTEGER PRIMARY KEY, checksum INTEGER, records BLOB)",
    "CREATE TABLE origin (settings TEXT, secret BLOB, checksum INTEGER)",
    "CREATE TABLE state (start INTEGER, end INTEGER, note BLOB, checksum INTEGER)",
    "INSERT INTO state VALUES (0, 0, NULL, NULL)",
)
_FORMAT_2_SCHEMA = (
    "PRAGMA user_version = 2",
    "CREATE TABLE expiry (cutoff INTEGER, horizon INTEGER, checksum INTEGER)",
    "CREATE TABLE partition_keys (code INTEGER PRIMARY KEY, name TEXT, checksum INTEGER)",
    "INSERT INTO expiry VALUES (NULL, NULL, NULL)",
)


class CorruptIndexError(CorruptDataError):
    """The stored index fails a checksum or lacks data."""


class LogExtent(NamedTuple):
    """The valid positions of a log, from `start` up to but excluding `end`."""

    start: int
    end: int
    tail: bytes  # the records of the last block, if it is not full


class ExpiryState(NamedTuple):
    """Two times in Unix milliseconds. The horizon is never later than the cutoff.

    Records up to `cutoff` are not in the sketch, and those up to `horizon` are not in the index either. One between
    the two can still supply the coordinates that a later record of its id omits.
    """

    cutoff: int = MIN_TIME
    horizon: int = MIN_TIME


def _compute_checksum(*values: object) -> int:
    return zlib.crc32(repr(values).encode())


def _compute_key_checksum(code: int, name: object) -> int:
    # The repr of text, unlike that of its bytes, depends on Python's Unicode version.
    return _compute_checksum(code, str(name).encode())


def _restrict_permissions(file: Path) -> None:
    """Make an index and its journal private if all users can access them. Access for a group alone is kept."""
    for path in (file, file.with_name(f"{file.name}-wal")):
        with suppress(FileNotFoundError, PermissionError):  # only the owner may change the mode
            if (mode := path.stat().st_mode) & 0o007:
                path.chmod(mode & 0o700)


class RecordLog:
    """The records of a table. Changes are not durable until `commit`.

    `write_records` only writes blocks. The records become part of the log when the caller assigns the result to
    `extent`, so an exception before that assignment leaves the log's contents unchanged.

    Args:
        file: The SQLite file, which is created if it does not exist.
        settings: The sketch's settings, which an existing file must match.
        width: The number of words in a record.
        durable: Whether the file must survive the process.
        extra_words: The names of the words after the payload, which an existing file must match.

    Raises:
        CorruptDataError: The file is damaged or has an unknown format.
        InvalidInputError: The file is another application's database, or has other settings.
        sqlite3.DatabaseError: The file is locked or cannot be accessed.
    """

    def __init__(
        self,
        file: Path,
        settings: dict[str, Any],
        width: int,
        *,
        durable: bool,
        extra_words: tuple[str, ...] = (),
    ) -> None:
        self._extra_words, self.expiry = list(extra_words), ExpiryState()
        settings = settings | {_EXTRA_WORDS_KEY: self._extra_words}
        self.width = width
        self.records_per_block = max(_BLOCK_BYTES // (8 * width), 1)
        self.extent, self.note = LogExtent(0, 0, b""), b""
        is_new = not file.exists()
        if not is_new and not file.stat().st_size:  # SQLite would treat it as a new database
            raise CorruptIndexError("the index file is empty")
        try:
            if is_new:
                file.touch(0o600)  # SQLite gives a new journal the mode of the database
            _restrict_permissions(file)
            self._db = sqlite3.connect(file, timeout=0, check_same_thread=False)
            self._db.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA page_size = 4096; PRAGMA cache_size = -{_CACHE_KB};"
                f"PRAGMA secure_delete = ON; PRAGMA synchronous = {'NORMAL' if durable else 'OFF'};"
                f"PRAGMA journal_mode = {'WAL' if durable else 'OFF'};"
                f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}; BEGIN EXCLUSIVE"
            )
            if self._fetch_rows("SELECT count(*) FROM sqlite_master") == [(0,)]:
                self._create_schema(settings)
            self._load_metadata(json.loads(json.dumps(settings)))
            self._db.commit()
        except BaseException:
            if hasattr(self, "_db"):
                self._db.close()
            if is_new and file.exists() and not file.stat().st_size:
                file.unlink()
            raise

    @property
    def start(self) -> int:
        """The position of the oldest record."""
        return self.extent.start

    @property
    def end(self) -> int:
        """The position of the next record."""
        return self.extent.end

    @property
    def chunk_size(self) -> int:
        """The number of records to process at once: a multiple of the block size that needs little memory."""
        return max(_SCAN_BYTES // (8 * self.width * self.records_per_block), 1) * self.records_per_block

    def _fetch_rows(self, statement: str, *parameters: object) -> list[Any]:
        # A partly read cursor that a traceback keeps alive would block checkpoints, so fetch everything at once.
        return self._db.execute(statement, parameters).fetchall()

    def _create_schema(self, settings: dict[str, Any]) -> None:
        for statement in _SCHEMA + (_FORMAT_2_SCHEMA if self._extra_words else ()):
            self._db.execute(statement)
        stored = {name: value for name, value in settings.items() if value or name not in _OPTIONAL_SETTINGS}
        origin = json.dumps(stored), secrets.token_bytes(16)
        self._db.execute("INSERT INTO origin VALUES (?, ?, ?)", (*origin, _compute_checksum(*origin)))
        self.commit(b"")

    def _read_verified_row(self, table: str) -> tuple[Any, ...]:
        rows = self._fetch_rows(f"SELECT * FROM {table} LIMIT 1")
        if not rows or _compute_checksum(*rows[0][:-1]) != rows[0][-1]:
            raise CorruptIndexError(f"the row of the SQLite table {table!r} is missing or fails its checksum")
        return tuple(rows[0][:-1])

    def _load_metadata(self, settings: dict[str, Any]) -> None:
        if self._fetch_rows("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise InvalidInputError(
                "index.sqlite is some other database, not a table's index: choose another directory"
            )
        if (version := self._fetch_rows("PRAGMA user_version")[0][0]) not in range(1, VERSION + 1):
            raise CorruptDataError(
                f"the index has format {version}, but this release reads up to format {VERSION}: upgrade streamproc"
            )
        settings_json, secret = self._read_verified_row("origin")
        self._stored_settings = json.loads(settings_json)
        self.columns = self._stored_settings.pop(_COLUMNS_KEY, None)
        for name, stored_value in (_OPTIONAL_SETTINGS | self._stored_settings).items():
            if (value := settings.get(name)) != stored_value:
                raise InvalidInputError(
                    f"the index was created with other settings ({name}={stored_value}, not {value}): "
                    "open it with those, or choose another directory"
                )
        self.secret = np.frombuffer(secret, np.uint64)
        self._load_state()

    def _load_state(self) -> None:
        start, end, self.note = self._read_verified_row("state")
        self.extent = LogExtent(start, end, b"")
        if self._extra_words:
            self.expiry = ExpiryState(*self._read_verified_row("expiry"))
        if tail_length := end % self.records_per_block:
            self.extent = LogExtent(start, end, self.read_range(end - tail_length, end).tobytes())

    def save_column_names(self, columns: tuple[str, ...]) -> None:
        """Store column names that were not among the settings."""
        origin = json.dumps(self._stored_settings | {_COLUMNS_KEY: columns}), self.secret.tobytes()
        self._db.execute(
            "UPDATE origin SET settings = ?, checksum = ?", (origin[0], _compute_checksum(*origin))
        )
        self.columns = columns

    def save_secret(self, secret: bytes) -> None:
        """Replace the 16-byte secret of an empty log."""
        settings_json, _ = self._read_verified_row("origin")
        checksum = _compute_checksum(settings_json, secret)
        self._db.execute("UPDATE origin SET secret = ?, checksum = ?", (secret, checksum))
        self.secret = np.frombuffer(secret, np.uint64)

    def read_partition_keys(self) -> dict[int, str]:
        """Return the stored partition keys that pass their checksums, by code."""
        rows = self._fetch_rows("SELECT * FROM partition_keys")
        return {code: name for code, name, checksum in rows if _compute_key_checksum(code, name) == checksum}

    def write_partition_keys(self, names: dict[int, str]) -> None:
        """Store partition keys by code."""
        rows = ((code, name, _compute_key_checksum(code, name)) for code, name in names.items())
        self._db.executemany("INSERT OR REPLACE INTO partition_keys VALUES (?, ?, ?)", rows)

    def delete_partition_keys(self, codes: list[int]) -> None:
        """Remove the partition keys of `codes`."""
        self._db.executemany("DELETE FROM partition_keys WHERE code = ?", zip(codes))

    def _parse_records(self, data: bytes | bytearray, record_count: int) -> np.ndarray:
        if len(data) != 8 * self.width * record_count:
            raise CorruptIndexError("records are missing or fail their checksum")
        return np.frombuffer(data, np.uint64).reshape(-1, self.width)

    def _write_blocks(self, numbers: Iterable[int], data: bytes) -> bytes:
        """Write `data` to the blocks `numbers`. Return the last block if it is not full, or else no bytes."""
        block_bytes = 8 * self.width * self.records_per_block
        blocks = [data[offset : offset + block_bytes] for offset in range(0, len(data), block_bytes)]
        rows = zip(numbers, map(zlib.crc32, blocks), blocks, strict=False)
        self._db.executemany("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?)", rows)
        return blocks[-1] if len(data) % block_bytes else b""

    def _read_blocks(self, numbers: list[int]) -> np.ndarray:
        """Return the verified records of the blocks `numbers`, which must be in ascending order."""
        query = "SELECT checksum, records FROM json_each(?) CROSS JOIN blocks ON number = value"
        rows = self._fetch_rows(query, str(numbers))
        data = bytearray().join(
            [block for checksum, block in rows if type(block) is bytes and zlib.crc32(block) == checksum]
        )
        unused_count = max((numbers[-1] + 1) * self.records_per_block - self.end, 0)
        return self._parse_records(data, len(numbers) * self.records_per_block - unused_count)

    def write_records(self, records: np.ndarray) -> LogExtent:
        """Write (n, width) `records` after the end of the log, and return the extent that includes them."""
        start, end, tail = self.extent
        tail = self._write_blocks(itertools.count(end // self.records_per_block), tail + records.tobytes())
        return LogExtent(start, end + len(records), tail)

    def get_empty_extent(self) -> LogExtent:
        """Return an extent without records. It starts after the current one, so no position is used twice."""
        position = self.end + -self.end % self.records_per_block
        return LogExtent(position, position, b"")

    def delete_unused_blocks(self) -> None:
        """Make the stored blocks match `extent`, after it has shrunk or a write was interrupted."""
        start, end, tail = self.extent
        self._db.execute("DELETE FROM blocks WHERE number < ?", (start // self.records_per_block,))
        self._db.execute("DELETE FROM blocks WHERE number >= ?", (end // self.records_per_block,))
        self._write_blocks([end // self.records_per_block], tail)

    def erase_records(self, positions: np.ndarray) -> None:
        """Overwrite the records at `positions`. Records before `start` were zeroed when they were deleted.

        Erasure runs in ascending order, so a deletion is never erased before the records that it supersedes.
        """
        positions, block_size = np.sort(positions[positions >= self.start]), self.records_per_block
        all_numbers, blocks_per_chunk = np.unique(positions // block_size), self.chunk_size // block_size
        for offset in range(0, len(all_numbers), blocks_per_chunk):
            numbers = all_numbers[offset : offset + blocks_per_chunk]
            bounds = positions.searchsorted([numbers[0] * block_size, (numbers[-1] + 1) * block_size])
            chunk_positions = positions[slice(*bounds)]
            records = self._read_blocks(numbers.tolist())
            rows = self._locate_records(numbers, chunk_positions)
            records[rows] = 0
            records[rows, 1] = DELETED
            if tail := self._write_blocks(numbers.tolist(), records.tobytes()):
                self.extent = self.extent._replace(tail=tail)

    def _locate_records(self, numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the row of each of `positions` among the records of the sorted blocks `numbers`."""
        block_size = self.records_per_block
        return numbers.searchsorted(positions // block_size) * block_size + positions % block_size

    def read_sorted_records(self, positions: np.ndarray) -> np.ndarray:
        """Return the (n, width) records at ascending `positions`. It is fast if many of them share blocks."""
        if len(positions) < _MIN_RECORDS_PER_BLOCK_READ * len(self._find_block_numbers(positions)):
            return self.read_records(positions)
        return self.read_verified_records(positions)

    def read_verified_records(self, positions: np.ndarray) -> np.ndarray:
        """Return the records at one or more ascending `positions`, after checking the blocks that hold them."""
        numbers = self._find_block_numbers(positions)
        return self._read_blocks(numbers.tolist()).take(self._locate_records(numbers, positions), axis=0)

    def _find_block_numbers(self, positions: np.ndarray) -> np.ndarray:
        numbers = positions // self.records_per_block
        return numbers[np.diff(numbers, prepend=-1) != 0]

    def read_records(self, positions: np.ndarray) -> np.ndarray:
        """Return the (n, width) records at `positions`, which may be in any order."""
        record_bytes, order = 8 * self.width, positions.argsort()  # adjacent records share a page read
        query = (
            f"SELECT substr(records, value % {self.records_per_block} * {record_bytes} + 1, {record_bytes}) "
            f"FROM json_each(?) CROSS JOIN blocks ON number = value / {self.records_per_block}"
        )
        data = b"".join(
            itertools.chain.from_iterable(self._db.execute(query, (str(positions[order].tolist()),)))
        )
        records = np.empty((len(positions), self.width), np.uint64)
        records[order] = self._parse_records(data, len(positions))
        return records

    def read_range(self, start: int, end: int) -> np.ndarray:
        """Return the verified records from `start` to `end`. Each must be a block boundary or the log's end."""
        block_size = self.records_per_block
        return self._read_blocks(list(range(start // block_size, (end - 1) // block_size + 1)))

    def scan_chunks(self, since: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the records in order, in chunks, each with the position of its first record.

        The scan starts at the block that holds the position `since`, or by default at the log's start.
        """
        first = max(self.start, 0 if since is None else since - since % self.records_per_block)
        for start in range(first, self.end, self.chunk_size):
            yield start, self.read_range(start, min(start + self.chunk_size, self.end))

    def commit(self, note: bytes) -> None:
        """Save all changes with `note`. They survive a killed process; a power failure needs `sync_to_disk`."""
        self.note = (
            note  # first, so that a later commit stores the note along with its changes if this one stops
        )
        state = self.start, self.end, note
        self._db.execute(
            "UPDATE state SET start = ?, end = ?, note = ?, checksum = ?", (*state, _compute_checksum(*state))
        )
        if self._extra_words:
            expiry = *self.expiry, _compute_checksum(*self.expiry)
            self._db.execute("UPDATE expiry SET cutoff = ?, horizon = ?, checksum = ?", expiry)
        self._db.commit()

    def sync_to_disk(self) -> None:
        """Write committed changes to disk and truncate the journal, which holds old versions of pages."""
        self._fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def rollback(self) -> None:
        """Discard the changes since the last commit."""
        self._db.rollback()
        self._load_state()

    def close(self) -> None:
        """Discard the changes since the last commit, and release the file."""
        self._db.close()
