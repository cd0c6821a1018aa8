"""Events through a real broker to the sketch, beside Quix Streams and a plain Faust agent."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product, repeat
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from benchmarks.chaos.cluster import Broker
from benchmarks.kafka.stream import TIMEOUT_SECONDS, DrainResult, Record, open_stream
from benchmarks.measuring import Options, Table, generate_mixture, measure_seconds
from sketches import Sketch
from streamproc.batches import build_point_column
from streamproc.pipeline.decoders.arrow import write_frames

EVENT_COUNTS = {2: 3_000_000, 16: 2_000_000}  # by dimension
TABLE_ID_COUNT = 1_000_000
FRAME_BLOCK_ROWS, FRAME_BLOCK_COUNT = 1_000_000, 12
PEER_SECONDS = 2.0
QUICK_SIZE_DIVISOR = 5
INVALID_VALUES = (b'{"id":1,"point":[1.5', b'{"id":1,"point":[1.5]}', b'{"id":1}', b"hello")


def measure_tables(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as name:
        broker = Broker(directory := Path(name))
        try:
            broker.start()
            yield from _measure_loads(options, broker.address, directory)
        finally:
            broker.stop()


def _measure_loads(options: Options, broker: str, directory: Path) -> Iterator[Table]:
    size_divisor, open_events = (
        QUICK_SIZE_DIVISOR if options.quick else 1,
        partial(open_stream, broker, directory),
    )
    rows: list[list[object]] = []
    for (dim, count), shape in product(EVENT_COUNTS.items(), ("nested", "flat")):
        with open_events(f"{shape}-{dim}", dim, is_nested=shape == "nested") as events:
            values = encode_json_events(
                generate_mixture(count // size_divisor, dim), is_nested=shape == "nested"
            )
            json_result = events.measure_drain(zip(repeat(None), values))
        row: list[object] = [f"{shape}, d = {dim}", f"{json_result.rate:,.0f}"]
        own_python = Path(sys.executable)
        for peer, python in (("quix", options.peers), ("faust", own_python), ("consume", own_python)):
            rate = python and _measure_peer_rate(python, peer, broker, events.topic, directory)
            row += [f"{rate:,.0f}", f"{json_result.rate / rate:.3g}×"] if rate else ["not run", ""]
        rows.append(row)
    yield Table(
        "JSON events through Kafka",
        "Events a second from a full topic, each with an id and coordinates of six decimals, in a list (flat) or as "
        "the fields of an object (nested). One `streamproc worker` with float32 points and default settings shares "
        "the machine with the broker. Quix Streams feeds River's STREAMKMeans (k = 20), the Faust agent only parses "
        "and counts, and the `consume()` loop of confluent-kafka discards its records unread.",
        [
            "events",
            "streamproc",
            "Quix + River",
            "ratio",
            "plain Faust agent",
            "ratio",
            "`consume()`",
            "ratio",
        ],
        rows,
    )

    rows = [_format_row("JSON events", json_result, json_result.rate, "")]
    with open_events("bad", dim) as events:
        with_invalid = events.measure_drain(inject_invalid_records(values))
    assert with_invalid.rejected == len(values[::100]), with_invalid
    rows.append(_format_row("the same, 1% of them bad", with_invalid, json_result.rate, "JSON events"))
    with open_events("pair", dim, workers=2) as events:
        two_worker_result = events.measure_drain(zip(repeat(None), values))
    rows.append(_format_row("the same, two workers", two_worker_result, json_result.rate, "JSON events"))

    ids = np.arange(size := TABLE_ID_COUNT // size_divisor)
    with open_events("table", dim, mode="table") as events:
        insert_result = events.measure_drain(attach_keys(ids, values[:size]))
        ids = np.random.default_rng(0).integers(size, size=size)
        update_result = events.measure_drain(
            attach_keys(ids, encode_json_events(generate_mixture(size, dim, seed=1), ids))
        )
    rows.append(_format_row("table mode, new ids", insert_result, json_result.rate, "JSON events"))
    rows.append(
        _format_row("table mode, updates of random ids", update_result, json_result.rate, "JSON events")
    )

    X = generate_mixture(FRAME_BLOCK_ROWS // size_divisor, dim)
    with open_events("frames", dim) as events:
        frames = [
            frame for ids in _generate_id_blocks(X) for _, frame in write_frames(build_frame_table(X, ids))
        ]
        frame_result = events.measure_drain(zip(repeat(None), frames))
    rows_per_frame = FRAME_BLOCK_COUNT * len(X) / len(frames)
    frame_result = frame_result._replace(
        rate=frame_result.rate * rows_per_frame, cpu=frame_result.cpu / rows_per_frame
    )
    rows.append(_format_row("Arrow frames", frame_result, _measure_library_rate(X), "`Sketch.insert`"))
    yield Table(
        "Other loads through Kafka",
        f"As above, at d = {dim}. Table mode holds {size:,} ids. `Sketch.insert` is timed on the frames' points, "
        "with no Kafka. Memory is the most that one worker was seen to hold, with Python and its libraries.",
        ["load", "events a second", "ratio", "CPU µs an event", "memory, MB"],
        rows,
    )


def _format_row(load: str, result: DrainResult, base_rate: float, base_name: str) -> list[object]:
    ratio = base_name and f"{result.rate / base_rate:.2f}× {base_name}"
    return [load, f"{result.rate:,.0f}", ratio, f"{result.cpu * 1e6:.2f}", f"{result.memory / 1e6:.0f}"]


def encode_json_events(
    X: np.ndarray, ids: np.ndarray | None = None, *, is_nested: bool = False
) -> list[bytes]:
    ids = np.arange(len(X)) if ids is None else ids
    values: list[bytes] = []
    field, names = "pickup" if is_nested else "point", [f"x{index}" for index in range(X.shape[1])]
    for start in range(0, len(X), step := 256):
        points = X[start : start + step].astype(float).round(6).tolist()
        if is_nested:
            points = [dict(zip(names, point, strict=True)) for point in points]
        pairs = zip(ids[start : start + step].tolist(), points, strict=True)
        values += [msgspec.json.encode({"id": id, field: point}) for id, point in pairs]
    return values


def inject_invalid_records(values: list[bytes]) -> Iterator[Record]:
    for i, value in enumerate(values):
        yield None, value if i % 100 else INVALID_VALUES[i // 100 % len(INVALID_VALUES)]


def attach_keys(ids: np.ndarray, values: list[bytes]) -> Iterator[Record]:
    return zip((b"%d" % id for id in ids.tolist()), values, strict=True)


def build_frame_table(X: np.ndarray, ids: np.ndarray) -> pa.Table:
    return pa.table({"id": ids, "point": build_point_column(X)})


def _generate_id_blocks(X: np.ndarray) -> np.ndarray:
    return np.arange(FRAME_BLOCK_COUNT * len(X)).reshape(FRAME_BLOCK_COUNT, -1)


def _measure_library_rate(X: np.ndarray) -> float:
    def insert(blocks: np.ndarray) -> None:
        sketch = Sketch(X.shape[1], dtype="float32")
        for ids in blocks:
            sketch.insert(X, ids=ids)

    blocks = _generate_id_blocks(X)
    insert(blocks[:1])
    return blocks.size / measure_seconds(lambda: insert(blocks), repeats=1)


def _measure_peer_rate(python: Path, peer: str, broker: str, topic: str, directory: Path) -> float:
    script = Path(__file__).with_name("peers.py")
    command = [python.absolute(), "-W", "ignore", script, peer, broker, topic, PEER_SECONDS]
    output = subprocess.check_output(list(map(str, command)), cwd=directory, timeout=TIMEOUT_SECONDS)
    return float(output.split()[-1])  # after the spinner that Faust draws
