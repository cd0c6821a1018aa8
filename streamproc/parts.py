"""Clusterings and answers that exceed a topic's record size, as several consecutive Kafka records.

In format 1, the value is cut into parts. Part i of the record with the key K has the key 0xFF "i/" K, which is not
valid UTF-8 and so equals no other key. The manifest {"parts": COUNT, "sha256": HEX} follows under the key K. Each
version of a record reuses the keys, so compaction keeps the latest one whole.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import msgspec

PART_BYTES = 900_000  # with its key, below a broker's default limit of 1 MB
_PART_KEY_PREFIX = b"\xff"
_MANIFEST_PREFIX = b'{"parts":'


class _Manifest(msgspec.Struct):
    parts: int
    sha256: str


def format_part_key(key: bytes, index: int) -> bytes:
    return b"%s%d/%s" % (_PART_KEY_PREFIX, index, key)


def count_parts(value: bytes) -> int:
    """Return the number of parts that `split_record` cuts `value` into."""
    return -(-len(value) // PART_BYTES)


def split_record(key: bytes, value: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and value of each part, and then those of the manifest."""
    for index in range(count_parts(value)):
        yield format_part_key(key, index), value[index * PART_BYTES : (index + 1) * PART_BYTES]
    yield key, msgspec.json.encode(_Manifest(count_parts(value), hashlib.sha256(value).hexdigest()))


def is_part_key(key: bytes | None) -> bool:
    return key is not None and key.startswith(_PART_KEY_PREFIX)


def parse_manifest(value: bytes | None) -> _Manifest | None:
    """Return the manifest in `value`, or None if it holds anything else."""
    if value is None or not value.startswith(_MANIFEST_PREFIX):
        return None
    try:
        return msgspec.json.decode(value, type=_Manifest)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None


class PartJoiner[Record]:
    """Restores split records. It keeps the parts of an unfinished one between calls.

    Args:
        read_record: Returns a record's key and value.
        replace_value: Returns a record with another value.
    """

    def __init__(
        self,
        read_record: Callable[[Record], tuple[bytes | None, bytes | None]],
        replace_value: Callable[[Record, bytes], Record],
    ) -> None:
        self._read_record = read_record
        self._replace_value = replace_value
        self._parts_by_key: dict[bytes | None, list[bytes]] = {}

    def join_records(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield `records`, oldest first, without the parts and with the whole value in place of each manifest.

        A manifest is skipped if the read started after its first part, or if compaction has removed one.
        """
        for record in records:
            key, value = self._read_record(record)
            if key is not None and is_part_key(key):
                index, _, record_key = key.removeprefix(_PART_KEY_PREFIX).partition(b"/")
                if index == b"0":
                    self._parts_by_key[record_key] = []
                if value is not None and record_key in self._parts_by_key:
                    self._parts_by_key[record_key].append(value)
            elif (manifest := parse_manifest(value)) is None:
                yield record
            else:
                value = b"".join(self._parts_by_key.pop(key, ()))
                if hashlib.sha256(value).hexdigest() == manifest.sha256:
                    yield self._replace_value(record, value)
