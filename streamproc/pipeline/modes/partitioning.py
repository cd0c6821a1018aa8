"""Checks that all records of an id share a partition and a key, without storing any ids.

Only records in one partition have an order, and compaction compares the bytes of keys. So each record needs a
key, and all keys must follow one layout: one JSON prefix, one Schema Registry schema and one partitioner.

The layout is learned from the first upserts. A record that contradicts it is *misplaced*, and is rejected.
Tombstones never influence the layout: one that matches only a partitioner which no upsert has excluded deletes
an id that is not in the index. If misplaced upserts are frequent, the producers have changed or the learned
layout is wrong. Rejecting them would then lose a large part of the table, so the worker stops.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple, cast

import numpy as np

from streamproc.batches import RecordBatch, Reject
from streamproc.checkpoint import CheckpointHeader
from streamproc.config import Config
from streamproc.errors import ConfigError, UserError
from streamproc.pipeline.decoders.arrow import FRAME_MAGIC
from streamproc.pipeline.decoders.fields import convert_key_to_id, parse_key
from streamproc.pipeline.decoders.registry import find_key_schemas
from streamproc.pipeline.modes.partitioners import KEY_HASHES

# The worker stops when misplaced upserts exceed this fraction of the records by more than this count.
MISPLACED_FRACTION = 0.01
MAX_MISPLACED_EXCESS = 100

_PARTITIONER_REMEDY = (
    "Partitions were added, or producers use different partitioners, so an id may have records in two "
    "partitions, in an unknown order. Write the table to a new topic, with one partition or with one "
    "partitioner (Java's or librdkafka's default)"
)
_KEY_FORMAT_REMEDY = (
    "Kafka treats two encodings of an id as two keys, so a point could count twice or outlive its deletion. "
    "Write the table to a new topic, with all keys spelled alike"
)
_JSON_OBJECT_PREFIX = rb'\{\s*"[^"]*"\s*:\s*"?'  # the text before the first value of a JSON key
_PREFIX_SEPARATOR = " of "  # a stored partitioner name is "HASH mod COUNT" or "HASH mod COUNT of PREFIX"
_BLANK_MARKERS = (b"null", b"{}", b'""')  # a JSON key that names no id contains one of these


class FilteredRecords(NamedTuple):
    """The records that act on the table, their indices in the original batch, and the rejects."""

    records: RecordBatch
    indices: Sequence[int]
    rejects: list[Reject]


class PartitionValidator:
    """Validates the keys of an events topic with `partition_count` partitions.

    Attributes:
        partitioners: The stored names of the partitioners that match all accepted upserts, or None if there
            has been no upsert.
        key_schema: The Schema Registry schema in the keys, "" if there is none, or None if it is unknown.
        misplaced_excess: The count of recent misplaced upserts beyond `MISPLACED_FRACTION` of the records.

    Raises:
        ConfigError: The topic has several partitions, and ids do not come from keys.
    """

    def __init__(self, config: Config, partition_count: int) -> None:
        self._config = config
        self._topic = config.topics.events
        self.partition_count = partition_count
        self._hashes = {
            format_partitioner_name(name, partition_count): KEY_HASHES[name] for name in KEY_HASHES
        }
        # With id_from = "key" a key may be a binary number whose first byte happens to be a quote.
        string_prefix = b"" if config.records.id_from == "key" else b'|"'
        self._match_prefix = re.compile(_JSON_OBJECT_PREFIX + string_prefix).match
        self._was_repartitioned = False
        self.reset_layout()
        if partition_count > 1 and config.records.id_from == "field":
            raise ConfigError(
                f'{self._topic} has {partition_count} partitions, and with id_from = "field" nothing keeps '
                "an id's records in one of them. Key the records by id and remove id_from, or use a topic "
                "with one partition"
            )

    def reset_layout(
        self,
        partitioners: list[str] | None = None,
        key_schema: str | None = None,
        misplaced_excess: float = 0.0,
    ) -> None:
        """Set the attributes of the same names. By default the layout becomes unknown."""
        self.partitioners, self.key_schema, self.misplaced_excess = partitioners, key_schema, misplaced_excess

    def inherit_layout(self, header: CheckpointHeader) -> None:
        """Adopt the layout in a checkpoint's `header`, so that a replay rejects the same records."""
        if not header.partitioners:
            return
        if split_partitioner_name(header.partitioners[0])[0] not in self._hashes:
            self._was_repartitioned = True  # a misplaced upsert may be one that an earlier owner applied
        elif self.partitioners is None:
            self.reset_layout(header.partitioners, header.key_schema)

    def has_consistent_keys(self, records: RecordBatch) -> bool:
        """Return whether `filter_records` would accept all `records`."""
        return not self._find_unkeyed_records(records) and not self._find_misplaced_records(records)

    def filter_records(self, records: RecordBatch) -> FilteredRecords:
        """Remove the records that have no usable key or are misplaced.

        An Arrow frame with a key is the last record of that key for compaction, so it becomes a tombstone.

        Raises:
            UserError: Misplaced upserts are too frequent to reject.
        """
        indices: Sequence[int] = range(len(records))
        if rejects := self._find_unkeyed_records(records):
            unkeyed = {reject.index for reject in rejects}
            keys, values = records.keys, records.values
            indices = [i for i in indices if i not in unkeyed or convert_key_to_id(keys[i]) is not None]
            records = records.take(indices).replace_values(
                [None if i in unkeyed else values[i] for i in indices]
            )
        misplaced = self._find_misplaced_records(records) if len(records) else {}
        self._limit_misplaced_upserts(records, misplaced)
        if misplaced:
            rejects += [Reject(indices[index], reason) for index, (reason, _) in misplaced.items()]
            accepted = [index for index in range(len(records)) if index not in misplaced]
            records, indices = records.take(accepted), [indices[index] for index in accepted]
        return FilteredRecords(records, indices, rejects)

    def _find_unkeyed_records(self, records: RecordBatch) -> list[Reject]:
        """Find the records with no key, with a key that names no id, or with an Arrow frame of many ids."""
        keys, values = records.keys, records.values
        joined_keys = b"".join(filter(None, keys))
        may_be_blank = any(marker in joined_keys for marker in _BLANK_MARKERS)
        if all(keys) and not may_be_blank and max(filter(None, values), default=b"") < FRAME_MAGIC:
            return []
        remedy = "key each record by its id, one id a record"
        if self._config.records.format == "debezium":
            remedy = "give the table a primary key"
        consequence = (
            f"has {self.partition_count} partitions, so its order among the id's records is unknown"
            if self.partition_count > 1
            else "is compacted, so a replay could lack it"
        )
        reason = f"no key names the record's id, and {self._topic} {consequence}; {remedy}"
        return [
            Reject(index, reason)
            for index, (key, value) in enumerate(zip(keys, values, strict=True))
            if not key or (value and value.startswith(FRAME_MAGIC)) or (may_be_blank and _is_blank_key(key))
        ]

    def _find_misplaced_records(self, records: RecordBatch) -> dict[int, tuple[str, str]]:
        """Update the layout from keyed `records`, and return the reason and remedy for each misplaced index."""
        keys = cast(Sequence[bytes], records.keys)
        is_upsert = np.fromiter(map(bool, records.values), bool, len(records))
        if self.partitioners is None and not is_upsert.any():
            return {}
        misplaced: dict[int, tuple[str, str]] = {}

        def check_format(formats: Sequence[str | None], expected: str | None) -> str | None:
            """Return the expected format, by default the most common one. A format of None matches any."""
            if expected is None:
                counts = Counter(name for name in compress(formats, is_upsert) if name is not None)
                expected = max(counts, key=counts.__getitem__, default=None)
            if expected is not None and formats.count(expected) < len(formats):
                for index, actual in enumerate(formats):
                    if actual is not None and actual != expected:
                        reason = (
                            f"its key has {_describe_format(actual)}, but other keys of {self._topic} have"
                        )
                        misplaced[index] = f"{reason} {_describe_format(expected)}", _KEY_FORMAT_REMEDY
            return expected

        known_prefix = split_partitioner_name(self.partitioners[0])[1] if self.partitioners else None
        prefix = check_format(self._get_key_prefixes(keys), known_prefix)
        if self._config.schema_registry:
            self.key_schema = check_format(find_key_schemas(records, self._config), self.key_schema)
        names = [split_partitioner_name(name)[0] for name in self.partitioners or self._hashes]
        if self.partition_count > 1:
            is_upsert[list(misplaced)] = False
            names, is_unmatched = self._match_partitioners(names, keys, records.partitions, is_upsert)
            reason = f"its key belongs in another partition of {self._topic} under {' or '.join(names)}"
            for index in np.flatnonzero(is_unmatched).tolist():
                misplaced.setdefault(index, (f"{reason}, which placed the other keys", _PARTITIONER_REMEDY))
        self.partitioners = [name + _PREFIX_SEPARATOR + prefix if prefix else name for name in names]
        return dict(sorted(misplaced.items()))

    def _match_partitioners(
        self, names: list[str], keys: Sequence[bytes], partitions: np.ndarray, is_upsert: np.ndarray
    ) -> tuple[list[str], np.ndarray]:
        """Return those of `names` that best match the upserts, and a mask of the records that none matches."""
        mismatches = {name: self._hashes[name](keys) % self.partition_count != partitions for name in names}
        fewest = min((mask[is_upsert] for mask in mismatches.values()), key=np.count_nonzero)
        best_names = [name for name, mask in mismatches.items() if np.array_equal(mask[is_upsert], fewest)]
        return best_names, np.logical_and.reduce([mismatches[name] for name in best_names])

    def _limit_misplaced_upserts(self, records: RecordBatch, misplaced: dict[int, tuple[str, str]]) -> None:
        upserts = [index for index in misplaced if records.values[index]]
        excess = max(0.0, self.misplaced_excess + len(upserts) - MISPLACED_FRACTION * len(records))
        if upserts and (self._was_repartitioned or excess > MAX_MISPLACED_EXCESS):
            index = upserts[0]
            reason, remedy = misplaced[index]
            raise UserError(
                f"too many records of {self._topic} are misplaced, such as offset {records.offsets[index]} of "
                f"partition {records.partitions[index]}: {reason}. {remedy}"
            )
        self.misplaced_excess = excess

    def _get_key_prefixes(self, keys: Sequence[bytes]) -> list[str]:
        """Return the JSON text that precedes the id in each key, or "" for a key that is not JSON."""
        if b'"' not in b"".join(keys):
            return [""] * len(keys)
        # Keys that sort between two keys with the same prefix have that prefix too.
        if (prefix := self._get_key_prefix(min(keys))) and prefix == self._get_key_prefix(max(keys)):
            return [prefix] * len(keys)
        return list(map(self._get_key_prefix, keys))

    def _get_key_prefix(self, key: bytes) -> str:
        if (match := self._match_prefix(key)) is None or parse_key(key) in (
            key,
            key.decode(errors="replace"),
        ):
            return ""
        return match[0].decode()


def find_partitioner_conflict(headers: Iterable[CheckpointHeader]) -> str | None:
    """Return the reason why the shards of `headers` cannot be summed although each is consistent, or None."""
    keyed_headers = [header for header in headers if header.partitioners]
    prefixes = {
        split_partitioner_name(name)[1] for header in keyed_headers for name in header.partitioners or ()
    }
    schemas = {header.key_schema for header in keyed_headers if header.key_schema is not None}
    for formats in (prefixes, schemas):
        if len(formats) > 1:
            first, second, *_ = map(_describe_format, sorted(formats))
            return f"one shard's keys have {first}, and another's have {second}. {_KEY_FORMAT_REMEDY}"
    if keyed_headers and not find_common_partitioners(keyed_headers):
        return f"the shards' keys were placed by different partitioners. {_PARTITIONER_REMEDY}"
    return None


def find_common_partitioners(headers: Iterable[CheckpointHeader]) -> list[str]:
    """Return the stored names of the partitioners that match all shards of `headers` which have had an upsert."""
    name_lists = [header.partitioners for header in headers if header.partitioners]
    return [name for name in next(iter(name_lists), []) if all(name in names for names in name_lists)]


def format_partitioner_name(hash_name: str, partition_count: int, prefix: str = "") -> str:
    """Return the stored name of a partitioner with one of `KEY_HASHES`, for keys that start with `prefix`."""
    return f"{hash_name} mod {partition_count}" + (prefix and _PREFIX_SEPARATOR + prefix)


def split_partitioner_name(stored_name: str) -> tuple[str, str]:
    """Return the partitioner and the key prefix in a stored name."""
    partitioner, _, prefix = stored_name.partition(_PREFIX_SEPARATOR)
    return partitioner, prefix


def _describe_format(key_format: str) -> str:
    return f"the prefix {key_format[:60]!r}" if key_format else "no prefix"


def _is_blank_key(key: bytes) -> bool:
    return any(marker in key for marker in _BLANK_MARKERS) and convert_key_to_id(key) is None
