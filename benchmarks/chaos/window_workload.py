"""Insertions that expire, of which one in 10 fails `where`."""

from collections.abc import Iterable, Iterator

import msgspec
from confluent_kafka import Message

from benchmarks.chaos.workload import (
    BATCH_EVENTS,
    ID_KINDS,
    KEYS,
    WHERE_RULE,
    Event,
    Record,
    Row,
    Workload,
    create_id,
    encode_frame,
)
from tests.worker.harness import generate_blobs


class WindowWorkload(Workload):
    """A window by the time in a field, with late events."""

    name = mode = "window"
    record_settings: tuple[str, ...] = (WHERE_RULE, 'timestamp = "ts"')

    def __init__(self, seed: int, is_keyed: bool = False, window_seconds: float = 40) -> None:
        super().__init__(seed, is_keyed, window_seconds)
        self.topic_config = {"retention.ms": "-1", "message.timestamp.type": "CreateTime"}
        self._rows_by_value: dict[bytes | None, list[Row]] = {}

    def generate_batch(self, partitions: int) -> list[Record]:
        events = self._generate_events(BATCH_EVENTS)
        if self._rng.random() < 0.5:
            return [self._create_record(encode_frame(events), events, partitions)]
        return [self._create_record(msgspec.json.encode(event), [event], partitions) for event in events]

    def generate_invalid_records(self, partitions: int) -> list[Record]:
        events = self._generate_events(20)
        partly_valid_frame = encode_frame([*events, self._create_event([float("nan"), 0.0], KEYS[0])])
        deletion = msgspec.json.encode(self._create_event([1, 2], KEYS[0], op="delete"))
        values = [None, *self._generate_invalid_values(), deletion]
        records = [Record(self._rng.randrange(partitions), value) for value in values]
        records.append(self._create_record(partly_valid_frame, events, partitions))
        self.reject_count += len(records)
        return records

    def iterate_rows(self) -> Iterator[Row]:
        return (row for rows in self._rows_by_value.values() for row in rows)

    def _create_record(self, value: bytes, events: list[Event], partitions: int) -> Record:
        partition = self._rng.randrange(partitions)
        self._rows_by_value[value] = [
            Row(event.get("id"), event["point"], event["city"], partition, event["ts"])
            for event in events
            if event["status"] == "open"
        ]
        return Record(partition, value)

    def _generate_events(self, count: int) -> list[Event]:
        kind, events = self._rng.choice(ID_KINDS), []
        for point in generate_blobs(count, seed=self._rng.getrandbits(64)).tolist():
            self.event_count += 1
            status = "draft" if self._rng.random() < 0.1 else "open"
            event = self._create_event(
                point, self._choose_key(), status=status, ts=self._generate_timestamp()
            )
            events.append(event if kind == "none" else event | {"id": create_id(kind, self.event_count)})
        return events


class AppendTimeWindowWorkload(WindowWorkload):
    """A window by the broker's timestamps, which are in order."""

    name = "append-time-window"
    record_settings = (WHERE_RULE,)

    def __init__(self, seed: int, is_keyed: bool = False, window_seconds: float = 40) -> None:
        super().__init__(seed, is_keyed, window_seconds)
        self.topic_config["message.timestamp.type"] = "LogAppendTime"

    def assign_timestamps(self, messages: Iterable[Message]) -> None:
        """Give the rows of `messages` the broker's timestamps. Rows of deleted records count as expired."""
        timestamps = {message.value(): message.timestamp()[1] for message in messages}
        for value, rows in self._rows_by_value.items():
            rows[:] = [row._replace(timestamp_ms=timestamps.get(value, 0)) for row in rows]
