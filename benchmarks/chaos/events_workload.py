"""Insertions, deletions and updates under rules. Any may go to any partition, so a deletion can come first."""

from collections.abc import Iterator
from itertools import chain

import msgspec

from benchmarks.chaos.workload import (
    BATCH_EVENTS,
    DELETE_RULE,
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


class EventsWorkload(Workload):
    """Half of the deletions match `delete_when`, and one event in 11 fails `where`."""

    name = mode = "events"
    record_settings = (WHERE_RULE, DELETE_RULE)

    def __init__(self, seed: int, is_keyed: bool = False) -> None:
        super().__init__(seed, is_keyed)
        self.topic_config = {"retention.ms": "-1"}
        self._live: dict[str, list[Row]] = {kind: [] for kind in ID_KINDS}

    def generate_batch(self, partitions: int) -> list[Record]:
        events = self._generate_events(BATCH_EVENTS)
        values = [encode_frame(events)] if self._rng.random() < 0.5 else map(msgspec.json.encode, events)
        return [Record(self._rng.randrange(partitions), value) for value in values]

    def generate_invalid_records(self, partitions: int) -> list[Record]:
        invalid_event = self._create_event([float("nan"), 0.0], KEYS[0], op="insert")
        values = [
            None,
            *self._generate_invalid_values(),
            msgspec.json.encode(self._create_event([1, 2], KEYS[0], op="update", old=[3])),
            encode_frame([*self._generate_events(20), invalid_event]),
        ]
        self.reject_count += len(values)
        return [Record(self._rng.randrange(partitions), value) for value in values]

    def iterate_rows(self) -> Iterator[Row]:
        return chain.from_iterable(self._live.values())

    def _generate_events(self, count: int) -> list[Event]:
        kind = self._rng.choice(ID_KINDS)
        points = generate_blobs(count, seed=self._rng.getrandbits(64)).tolist()
        return [self._generate_event(kind, point) for point in points]

    def _generate_event(self, kind: str, point: list[float]) -> Event:
        self.event_count += 1
        live = self._live[kind]
        action = self._rng.choices(("insert", "skip", "delete", "cancel", "update"), (11, 2, 2.5, 2.5, 4))[0]
        if action in ("insert", "skip") or not live:
            row = Row(create_id(kind, self.event_count), point, self._choose_key())
            fields: Event = {"op": "insert", "status": "draft" if action == "skip" else "accepted"}
            live += [row] * (action != "skip")
        else:
            index = self._rng.randrange(len(live))
            live[index], live[-1] = live[-1], live[index]
            row = live.pop()
            fields = {"type": "cancelled"} if action == "cancel" else {"op": action}
            if action == "update":
                fields["old"] = row.point
                live.append(row := row._replace(point=point))
        return self._create_event(row.point, row.key, **fields) | ({} if row.id is None else {"id": row.id})
