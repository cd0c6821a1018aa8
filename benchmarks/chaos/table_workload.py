"""Upserts and deletions by id. Deletions may name ids that are gone, and deleted ids may return."""

import random
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from benchmarks.chaos.workload import (
    BATCH_EVENTS,
    DELETE_RULE,
    KEYS,
    WHERE_RULE,
    Event,
    Record,
    Row,
    Workload,
    get_time_ms,
)
from tests.worker.harness import generate_blobs

REPEAT_SHARE = 0.1  # of batches, which begin by repeating the end of the one before

type Id = int | str


class _Change(NamedTuple):
    id: Id
    record: Record
    row: Row | None  # None for a deletion


class TableWorkload(Workload):
    """Rules, and expiry by the records' timestamps, on a topic with retention: only the changelog can rebuild it.

    An id changes about three times, and may move to another key. Its record with the greatest timestamp wins.
    """

    name = mode = "table"
    excluded_faults: tuple[str, ...] = ("added partition",)  # it would move the keys, which workers refuse
    record_settings: tuple[str, ...] = (WHERE_RULE, DELETE_RULE)

    def __init__(self, seed: int, is_keyed: bool = False, window_seconds: float = 40) -> None:
        super().__init__(seed, is_keyed, window_seconds)
        self.topic_config = {"retention.ms": "86400000"}
        self.tombstone_count = self.repeat_count = 0
        self._latest: dict[Id, _Change] = {}
        self._retired: set[Id] = set()
        self._repeatable: list[_Change] = []

    def generate_batch(self, partitions: int) -> list[Record]:
        is_repeat = self._rng.random() < REPEAT_SHARE
        repeated = self._repeatable[self._rng.randrange(BATCH_EVENTS) :] if is_repeat else []
        self.repeat_count += len(repeated)
        records, self._repeatable = list(map(self._apply_change, repeated)), []
        for point in generate_blobs(BATCH_EVENTS, seed=self._rng.getrandbits(64)).tolist():
            id_ = self._choose_id(self._rng)
            if (change := self._generate_lifecycle_change(id_)) is None:
                self._repeatable.append(change := self._generate_change(id_, point, partitions))
            records.append(self._apply_change(change))
        return records

    def generate_invalid_records(self, partitions: int) -> list[Record]:
        """Each removes a live point. The id is not used again, so compaction leaves it to be counted."""
        records, self._repeatable = [], []
        for value in filter(None, self._generate_invalid_values()):
            row = self._rng.choice(list(self.iterate_rows()))
            assert row.id is not None
            self._retired.add(row.id)
            record = _create_record(row.id, value, partitions, max(get_time_ms(), row.timestamp_ms))
            records.append(self._apply_change(_Change(row.id, record, None)))
        self.reject_count += len(records)
        return records

    def generate_aborted_records(self, partitions: int, rng: random.Random) -> list[Record]:
        upsert = msgspec.json.encode(self._create_event([1, 2], KEYS[0]))
        values = [None, upsert, b"invalid value in an aborted transaction"]
        return [_create_record(self._choose_id(rng), rng.choice(values), partitions) for _ in range(500)]

    def iterate_rows(self) -> Iterator[Row]:
        return (change.row for change in self._latest.values() if change.row is not None)

    def _apply_change(self, change: _Change) -> Record:
        self.event_count += 1
        self.tombstone_count += change.record.value is None
        latest = self._latest.get(change.id)
        if not (latest and self.window_seconds) or change.record.timestamp_ms >= latest.record.timestamp_ms:
            self._latest[change.id] = change
        return change.record

    def _choose_id(self, rng: random.Random) -> Id:
        while True:
            number = rng.randrange(1000 + self.event_count // 3)
            id_ = (number, 2**53 + number, f"point-{number}")[number % 3]
            if id_ not in self._retired:
                return id_

    def _generate_lifecycle_change(self, id_: Id) -> _Change | None:
        """For some ids with a recent point, return a record without coordinates, which postpones its expiry."""
        latest, now_ms = self._latest.get(id_), get_time_ms()
        if latest is None or latest.row is None or self._rng.random() > 0.3:
            return None
        if not 0 <= now_ms - latest.row.timestamp_ms < 1000 * self.window_seconds / 2:
            return None
        value = msgspec.json.encode({"status": "accepted", "city": latest.row.key})
        record = latest.record._replace(value=value, timestamp_ms=now_ms)
        return _Change(id_, record, latest.row._replace(timestamp_ms=now_ms))

    def _generate_change(self, id_: Id, point: list[float], partitions: int) -> _Change:
        spelling = self._rng.choice([id_, str(id_), None])  # or only the key names it
        named: Event = {} if spelling is None else {"id": spelling}
        event = self._create_event(point, self._choose_key(), **named)
        deletions = [None, named | {"op": "delete"}]
        if self.record_settings:
            deletions += [event | {"status": "delivered"}, named | {"type": "cancelled"}]
        is_upsert = self._rng.random() < 0.7
        content = event if is_upsert else self._rng.choice(deletions)
        value = None if content is None else msgspec.json.encode(content)
        record = _create_record(id_, value, partitions, self._generate_timestamp())
        row = Row(id_, point, event["city"], record.partition, record.timestamp_ms)
        return _Change(id_, record, row if is_upsert else None)


class CompactedTableWorkload(TableWorkload):
    """No rules and no expiry, on a topic that is compacted within seconds and so can rebuild the table."""

    name = "compacted-table"
    excluded_faults = (*TableWorkload.excluded_faults, "retention")
    record_settings = ()

    def __init__(self, seed: int, is_keyed: bool = False) -> None:
        super().__init__(seed, is_keyed, window_seconds=0)
        self.topic_config = {
            "cleanup.policy": "compact",
            "segment.ms": "3000",
            "min.cleanable.dirty.ratio": "0.01",
            "delete.retention.ms": "30000",
        }


def _create_record(id_: Id, value: bytes | None, partitions: int, timestamp_ms: int = 0) -> Record:
    key = str(id_).encode()
    return Record(zlib.crc32(key) % partitions, value, key, timestamp_ms)  # librdkafka's default partitioner
