"""One worker with a steady live set: python -m benchmarks.soak [MINUTES] [--mode table] [--rate EVENTS]

Prints, for each tenth of the run, the throughput, the worker's memory and the disk space of its state.
"""

import itertools
import json
import math
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
import numpy as np
import psutil
import pyarrow as pa
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from benchmarks.chaos.cluster import wait_until
from benchmarks.worker_process import run_worker
from streamproc.batches import build_point_column
from streamproc.pipeline.decoders.arrow import write_frames
from tests.worker.broker import Broker

# In events mode, a round moves JSON_EVENTS points, and replaces the FRAME_ROWS oldest of the others by new ones.
JSON_EVENTS, FRAME_ROWS, LIVE_ROUNDS = 5_000, 20_000, 50
# In table mode, a round moves some of a fixed set of ids, and adds new ids. Some of those are deleted in the next
# round, and the others expire.
FIXED_IDS, MOVED_IDS, NEW_IDS, DELETED_IDS = 200_000, 3_000, 1_500, 500
WINDOW_SECONDS = 30
BACKLOG_ROUNDS = 200  # without a rate limit the producer stays this far ahead, so that the worker never idles
QUICK_MINUTES = 0.5
DISK_PATTERNS = {
    "state topic": "kafka/logs/soak.state-*/*.log",
    "changelog topic": "kafka/logs/soak.changelog-*/*.log",
    "data_dir": "streamproc-data/**/index.sqlite*",
}

type Round = list[tuple[bytes | None, bytes | None]]  # keys and values


class SoakWorkload(NamedTuple):
    settings: str
    generate_rounds: Callable[[], Iterator[Round]]
    round_events: int
    round_records: int
    partition_count: int  # of the events topic that the worker creates
    warm_up_seconds: float  # until the live set is steady


def generate_points(seed, n):
    rng = np.random.default_rng(seed)
    return np.random.default_rng(0).normal(0, 20, (30, 2))[rng.integers(30, size=n)] + rng.normal(size=(n, 2))


def encode_json_events(op, block, old, new):
    rows = enumerate(
        zip(
            generate_points([block, old], JSON_EVENTS).tolist(),
            generate_points([block, new], JSON_EVENTS).tolist(),
            strict=True,
        )
    )
    events = (
        {"op": op, "id": f"{block}-{i}", "point": b} | ({"old": a} if op == "update" else {})
        for i, (a, b) in rows
    )
    return [json.dumps(event).encode() for event in events]


def encode_frame(op, number):
    ids = np.arange(FRAME_ROWS) + number * FRAME_ROWS
    ops = pa.DictionaryArray.from_arrays(np.zeros(FRAME_ROWS, np.int8), [op])
    ((_, data),) = write_frames(
        pa.table({"op": ops, "id": ids, "point": build_point_column(generate_points(number, FRAME_ROWS))})
    )
    return data


def generate_event_rounds():
    moves = [
        encode_json_events("update", block, side, 1 - side) for side in (0, 1) for block in range(LIVE_ROUNDS)
    ]
    for block in range(LIVE_ROUNDS):
        values = [*encode_json_events("insert", block, 0, 0), encode_frame("insert", block)]
        yield [(None, value) for value in values]
    for number in itertools.count():
        frames = encode_frame("delete", number), encode_frame("insert", number + LIVE_ROUNDS)
        yield [(None, value) for value in (*moves[number % len(moves)], *frames)]


def generate_table_rounds():
    rng = np.random.default_rng(0)
    for number in itertools.count():
        keys = [b"courier-%d" % id_ for id_ in rng.integers(FIXED_IDS, size=MOVED_IDS).tolist()]
        keys += [b"order-%d-%d" % (number, index) for index in range(NEW_IDS)]
        values = [
            msgspec.json.encode({"point": point}) for point in generate_points(number, len(keys)).tolist()
        ]
        tombstones = [(b"order-%d-%d" % (number - 1, index), None) for index in range(DELETED_IDS)]
        yield [*zip(keys, values, strict=True), *tombstones]


WORKLOADS = {
    "events": SoakWorkload("", generate_event_rounds, JSON_EVENTS + 2 * FRAME_ROWS, JSON_EVENTS + 2, 4, 30),
    "table": SoakWorkload(
        f'mode = "table"\nwindow = "{WINDOW_SECONDS}s"\nchangelog = true',
        generate_table_rounds,
        MOVED_IDS + NEW_IDS + DELETED_IDS,
        MOVED_IDS + NEW_IDS + DELETED_IDS,
        1,
        3 * WINDOW_SECONDS,
    ),
}


def run_soak(directory, broker, worker, workload, seconds, rate):
    """Return one row for each clustering: the time, events, CPU seconds, points, memory and disk sizes."""
    admin = AdminClient(broker.get_client_settings())
    producer = Producer(broker.get_client_settings(enable_idempotence=True, linger_ms=50))
    consumer = Consumer(broker.get_client_settings(group_id="soak", auto_offset_reset="earliest"))
    wait_until("the worker's shard", lambda: "Reading shard" in (directory / "worker.log").read_text())
    consumer.assign([TopicPartition("soak.clusterings", 0, 0)])
    rounds, sent_rounds, covered_rounds, samples = workload.generate_rounds(), 0, 0, []
    recent_offsets, started_at = deque(maxlen=30), time.monotonic()
    while not samples or samples[-1][0] - samples[0][0] < seconds:
        elapsed = time.monotonic() - started_at
        is_ahead = sent_rounds > min(covered_rounds + BACKLOG_ROUNDS, elapsed * rate / workload.round_events)
        if not is_ahead:
            for key, value in next(rounds):
                producer.produce("soak.events", value, key, sent_rounds % workload.partition_count)
            sent_rounds += 1
            producer.poll(0)
            while len(producer) > 5 * workload.round_records:
                producer.poll(0.01)
        if (message := consumer.poll(0.05 if is_ahead else 0)) is None:
            assert worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE, "the worker ended"
            continue
        clustering = json.loads(message.value())
        covered_rounds = sum(clustering["offsets"].values()) / workload.round_records
        if elapsed > workload.warm_up_seconds:
            sizes = [sum(map(get_file_size, directory.glob(pattern))) for pattern in DISK_PATTERNS.values()]
            progress = time.monotonic(), covered_rounds * workload.round_events, sum(worker.cpu_times()[:2])
            samples.append((*progress, clustering["points"], worker.memory_info().rss, *sizes))
        recent_offsets.append(clustering["offsets"])
        # These events have been in a checkpoint for a long time, and would fill the disk.
        if len(recent_offsets) == recent_offsets.maxlen:
            admin.delete_records(
                [TopicPartition("soak.events", int(key), offset) for key, offset in recent_offsets[0].items()]
            )
    consumer.close()
    producer.flush()
    return np.array(samples)


def get_file_size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:  # deleted since the listing
        return 0


def print_report(samples):
    header = ["minute", "events/s", "events a CPU second", "live points", "worker MB"]
    header += [f"{name} MB, peak" for name in DISK_PATTERNS]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for part in np.array_split(samples, max(1, min(10, len(samples) // 5))):
        seconds, events, cpu_seconds = (part[-1] - part[0])[:3]
        points, memory = np.median(part[:, 3:5], axis=0)
        values = [
            events / seconds,
            events / cpu_seconds,
            points,
            memory / 1e6,
            *part[:, 5:].max(axis=0) / 1e6,
        ]
        minute = (part[-1, 0] - samples[0, 0]) / 60
        print(f"| {minute:.1f} | {' | '.join(f'{value:,.0f}' for value in values)} |")


@click.command(context_settings={"show_default": True})
@click.argument("minutes", default=20.0)
@click.option(
    "--mode", default="events", type=click.Choice(list(WORKLOADS)), help="A table has expiry and a changelog."
)
@click.option("--rate", default=math.inf, type=click.FloatRange(1), help="The maximum events a second.")
@click.option("--quick", is_flag=True, help=f"Run for {QUICK_MINUTES} minutes, with no warm-up.")
def main(minutes, mode, rate, quick):
    """Run one worker for MINUTES after a warm-up, on a broker of its own, which needs Java."""
    workload = WORKLOADS[mode]
    if quick:
        minutes, workload = QUICK_MINUTES, workload._replace(warm_up_seconds=0)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        broker = Broker(directory, "log.retention.check.interval.ms=10000")
        stack.callback(broker.stop)
        broker.start()
        settings = (
            f'name = "soak"\n{workload.settings}\n[kafka]\n"bootstrap.servers" = "{broker.address}"\n'
            '[points]\ndim = 2\n[clustering]\nevery = "1s"\n[web]\nport = 0\n'
        )
        worker = psutil.Process(stack.enter_context(run_worker(directory, settings)).pid)
        print_report(run_soak(directory, broker, worker, workload, 60 * minutes, rate))


if __name__ == "__main__":
    main()
