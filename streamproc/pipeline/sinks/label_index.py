"""The current label and event time of each id of a table, for the rules that depend on an id's earlier records.

The labeller trails the shards and may run on another worker, so it cannot use their indexes: a tombstone that a
shard wrote could precede the label that it should remove. This index is rebuilt from the labels topic instead.
"""

import math
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import Message
from msgspec.structs import replace

from streamproc.config import Config
from streamproc.kafka.producer import Headers
from streamproc.pipeline.sinks.label_records import LabelChunk
from streamproc.protocol import Label

# The JSON array [event time in Unix milliseconds, partition of the events topic]. Tombstones have it too.
EVENT_HEADER = "event-v1"
# On the tombstone of an expired id: its label, which a late event without coordinates can still renew.
EXPIRED_LABEL_HEADER = "expired-label-v1"

type LabelRecord = tuple[bytes, bytes | None, Headers]

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32000;
    CREATE TABLE labels (
        id BLOB PRIMARY KEY, timestamp INTEGER, partition INTEGER, value BLOB, is_visible INTEGER
    ) WITHOUT ROWID;
    CREATE INDEX labels_by_timestamp ON labels (is_visible, timestamp);
"""
_UPSERT = "INSERT OR REPLACE INTO labels VALUES (?, ?, ?, ?, ?)"
_SELECT = "SELECT timestamp, partition, value, is_visible FROM labels WHERE id = ?"


class _Row(NamedTuple):
    timestamp: int
    partition: int
    value: bytes | None  # None after a deletion, whose timestamp still excludes older records
    is_visible: bool  # whether the id's last record on the labels topic is a label


def requires_label_index(config: Config) -> bool:
    """Return whether an event's label can depend on earlier events of its id."""
    traits = config.mode_traits
    return traits.requires_ids and (traits.uses_event_time or (traits.is_keyed and _may_omit_point(config)))


def _may_omit_point(config: Config) -> bool:
    return config.records.has_rules or config.records.format == "debezium"


class LabelIndex:
    """A temporary index on disk of the ids in `shards`, restored from `messages` of the labels topic."""

    def __init__(self, config: Config, shards: Collection[int], messages: Iterable[Message]) -> None:
        self._cutoff_ms = -1  # of the latest call of `expire_labels`
        self._window_ms = round(1000 * config.window_seconds) or math.inf
        # As in the shard, an event without coordinates keeps a point that is less than one window older.
        self._retention_ms = self._window_ms if _may_omit_point(config) else 0
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        for message in messages:
            id_, value = message.key(), message.value()
            row = None
            with suppress(KeyError, TypeError, msgspec.DecodeError):
                headers: dict[str, Any] = dict(message.headers() or ())
                timestamp, partition = msgspec.json.decode(headers[EVENT_HEADER], type=tuple[int, int])
                row = _Row(
                    timestamp, partition, value or headers.get(EXPIRED_LABEL_HEADER), value is not None
                )
            if row is None:  # the tombstone of a truncation
                self._database.execute("DELETE FROM labels WHERE id = ?", (id_,))
            elif row.partition % config.shards in shards:
                self._database.execute(_UPSERT, (id_, *row))

    def close(self) -> None:
        self._database.close()

    def apply_chunk(self, chunk: LabelChunk, cutoff_ms: int = -1) -> Iterator[LabelRecord]:
        """Yield the records for the events of `chunk` that take effect and are newer than `cutoff_ms`."""
        execute = self._database.execute
        timestamps = [0] * len(chunk.labels) if chunk.timestamps is None else chunk.timestamps.tolist()
        events = zip(
            chunk.labels, timestamps, chunk.deleted.tolist(), chunk.keeps_point.tolist(), strict=True
        )
        for label, timestamp, is_deleted, keeps_point in events:
            assert label.id is not None
            id_ = label.id.encode()
            previous = _Row(*(execute(_SELECT, (id_,)).fetchone() or (-1, 0, None, False)))
            if timestamp < previous.timestamp:
                continue
            value = None if is_deleted else msgspec.json.encode(label)
            if keeps_point:
                if previous.value is None or timestamp - previous.timestamp >= self._window_ms:
                    continue
                value = _carry_label_over(previous.value, label)
                if value == previous.value and timestamp == previous.timestamp:
                    continue
            # An expired event is indexed without a record, since a later event may keep its point.
            is_written = timestamp > max(cutoff_ms, self._cutoff_ms)
            is_visible = value is not None if is_written else previous.is_visible
            execute(_UPSERT, (id_, timestamp, label.partition, value, is_visible))
            if is_written:
                yield id_, value, _build_headers(timestamp, label.partition)

    def expire_labels(self, cutoff_ms: int) -> Iterator[LabelRecord]:
        """Yield a tombstone for each label whose event time is at most `cutoff_ms`, and remove old rows."""
        execute = self._database.execute
        self._cutoff_ms = cutoff_ms = max(cutoff_ms, self._cutoff_ms)
        condition = "is_visible = 1 AND timestamp <= ?"
        for id_, timestamp, partition, value in execute(
            f"SELECT id, timestamp, partition, value FROM labels WHERE {condition}", (cutoff_ms,)
        ):
            headers = _build_headers(timestamp, partition)
            yield id_, None, [*headers, (EXPIRED_LABEL_HEADER, value)] if self._retention_ms else headers
        execute(f"UPDATE labels SET is_visible = 0 WHERE {condition}", (cutoff_ms,))
        execute(
            "DELETE FROM labels WHERE is_visible = 0 AND timestamp <= ?", (cutoff_ms - self._retention_ms,)
        )


def _carry_label_over(previous_value: bytes, label: Label) -> bytes:
    """Return the label after an event without coordinates. In another key, the point's cluster is unknown."""
    previous = msgspec.json.decode(previous_value, type=Label)
    if label.key not in (None, previous.key):
        return msgspec.json.encode(label)
    return msgspec.json.encode(replace(previous, expires=label.expires))


def _build_headers(timestamp: int, partition: int) -> Headers:
    return [(EVENT_HEADER, b"[%d,%d]" % (timestamp, partition))]
