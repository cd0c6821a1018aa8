"""What is written to the events topic, and the points that must result. Independent of Kafka and the faults."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from sketches import KeyedSketch, Sketch
from streamproc.pipeline.decoders.arrow import write_frames

BATCH_EVENTS = 200
ID_KINDS = ("none", "number", "text")
KEYS = tuple(f"city-{number}" for number in range(6))
KEY_WEIGHTS = (200, 40, 20, 10, 5, 1)
MAX_K = 10  # the smallest tables, so that few points fill them
WHERE_RULE = 'where = { status = ["open", "accepted"] }'
DELETE_RULE = 'delete_when = { type = ["cancelled"] }'

Event = dict[str, Any]


class Record(NamedTuple):
    partition: int
    value: bytes | None
    key: bytes | None = None
    timestamp_ms: int = 0  # 0 is the producer's current time


class Row(NamedTuple):
    """A point that counts unless it has expired."""

    id: int | str | None
    point: list[float]
    key: str
    partition: int = 0
    timestamp_ms: int = 0


class Workload(ABC):
    """Every record from `generate_batch` and `generate_invalid_records` is committed exactly once.

    Attributes:
        window_seconds: The time after which a point expires, or 0.
        event_count: The number of events generated so far.
        reject_count: The number of records generated so far that must be rejected.
    """

    name: str
    mode: str
    topic_config: dict[str, str]
    excluded_faults: tuple[str, ...] = ()
    record_settings: tuple[str, ...] = ()  # the lines of the [records] table

    def __init__(self, seed: int, is_keyed: bool = False, window_seconds: float = 0) -> None:
        self.is_keyed, self.window_seconds = is_keyed, window_seconds
        self.event_count = self.reject_count = 0
        self._rng = random.Random(seed)

    @abstractmethod
    def generate_batch(self, partitions: int) -> list[Record]: ...

    @abstractmethod
    def generate_invalid_records(self, partitions: int) -> list[Record]:
        """Return records that must each be rejected."""

    @abstractmethod
    def iterate_rows(self) -> Iterator[Row]:
        """Yield the points that have not been deleted or replaced, including the expired ones."""

    def generate_aborted_records(self, partitions: int, rng: random.Random) -> list[Record]:
        """Return records that would change the result if they were committed. Any thread may call it."""
        events = [self._create_event([rng.random(), rng.random()], KEYS[0]) for _ in range(100)]
        values = [
            encode_frame(events),
            b"invalid value in an aborted transaction",
            *map(msgspec.json.encode, events),
        ]
        return [Record(partition, value) for partition in range(partitions) for value in values]

    def format_settings(self) -> str:
        """Return TOML: the top-level settings that the workload needs, then [records] and [points]."""
        lines = [f'mode = "{self.mode}"']
        lines += ['key_by = "city"'] * self.is_keyed
        lines += [f'window = "{self.window_seconds:g}s"'] * (self.window_seconds > 0)
        return "\n".join(
            [*lines, "[records]", *self.record_settings, "[points]", "dim = 2", f"max_k = {MAX_K}"]
        )

    def build_expected_sketch(self, rows: list[Row]) -> Sketch | KeyedSketch:
        """Insert only the live `rows`, which shares neither decoding nor deletion with the workers."""
        points, ids = [row.point for row in rows], [row.id for row in rows]
        sketch = (KeyedSketch if self.is_keyed else Sketch)(2, max_k=MAX_K)
        if rows:
            sketch.insert(points, ids, **({"keys": [row.key for row in rows]} if self.is_keyed else {}))
        return sketch

    def _choose_key(self) -> str:
        return self._rng.choices(KEYS, KEY_WEIGHTS)[0]

    def _create_event(self, point: Any, key: str, **fields: Any) -> Event:
        """Return an event that passes `where`, and that has every field which any workload reads."""
        return {"point": point, "status": "open", "city": key, "ts": get_time_ms()} | fields

    def _generate_timestamp(self) -> int:
        """Return the current time, or for 3 in 10 events a late, an expired or a future one."""
        windows = self._rng.uniform(-2, 0.25) if self._rng.random() < 0.3 else 0
        return get_time_ms() + round(1000 * windows * self.window_seconds)

    def _generate_invalid_values(self) -> list[bytes]:
        """Return values that every mode rejects entirely."""
        valid_event = self._create_event([1.0, 2.0], KEYS[0])
        valid_frame = encode_frame([valid_event] * 50)
        changes: Iterable[Event] = ({"point": [1, 2, 3]}, {"point": [1, "two"]}, {"op": "explode"})
        return [
            b"",
            b"not json",
            b"\x00" + self._rng.randbytes(self._rng.randrange(5000)),
            b"[" * 100_000,
            b'{"point": [1, 2',
            msgspec.json.encode(valid_event).replace(b"2.0", b"1e999"),
            *(msgspec.json.encode(valid_event | change) for change in changes),
            valid_frame[: self._rng.randrange(20, len(valid_frame) - 20)],
        ]


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def create_id(kind: str, number: int) -> int | str | None:
    return {"none": None, "number": number, "text": f"point-{number}"}[kind]


def encode_frame(events: list[Event]) -> bytes:
    names = sorted({name for event in events for name in event})
    ((_, frame),) = write_frames(pa.table({name: [event.get(name) for event in events] for name in names}))
    return frame
