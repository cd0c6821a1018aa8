"""Table mode's rate, from JSON values to the sketch: python -m benchmarks.table

The first table compares it with events mode. The second compares it with itself under expiry and a changelog, which
is written to a local broker. Reading from Kafka is left out. It costs all variants the same, so the ratios of a
worker are closer to 1.
"""

import multiprocessing
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import click
import msgspec
import numpy as np

from benchmarks.wide_table import get_peak_bytes
from sketches import Sketch, SketchTable
from streamproc.batches import RecordBatch
from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config, make_config
from streamproc.config_tables import PointSettings
from streamproc.interfaces import ShardBatch
from streamproc.kafka import connection
from streamproc.kafka.changelog_topic import prepare_changelog_topic
from streamproc.pipeline.modes import events, table
from streamproc.pipeline.persistence.changelog import ChangelogReader, ChangelogWriter
from tests.worker.broker import Broker

BATCH = 20_000
COMMIT_EVERY = 2_000_000  # records: about the default ten seconds between checkpoints
KINDS = ("rising", "random", "text")
PARTS = ("events", "expiry")
QUICK_ID_COUNT = 100_000
START_MS = 1_800_000_000_000


def generate_ids(numbers, kind):
    if kind == "rising":
        return numbers.tolist()
    scattered = (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) % np.uint64(2**63)).tolist()
    return scattered if kind == "random" else [f"order-{number:016x}" for number in scattered]


@contextmanager
def accumulate_time(seconds):
    start = np.array([time.process_time(), time.perf_counter()])
    yield
    seconds += np.array([time.process_time(), time.perf_counter()]) - start


def format_rates(record_count, baseline_seconds, seconds):
    columns = record_count / baseline_seconds / 1e6, record_count / seconds / 1e6, baseline_seconds / seconds
    return " | ".join(" / ".join(f"{value:.2f}" for value in pair) for pair in columns)


def measure_id_kind(kind, count, dim):
    """Both modes take each batch in turn, so that a busy machine slows them alike."""
    rng, sketch = np.random.default_rng(0), Sketch(dim)
    as_events, as_table = (Config("bench", PointSettings(dim=dim), mode=mode) for mode in ("events", "table"))
    directory = tempfile.TemporaryDirectory()

    def measure_phase(index, batches):
        events_seconds, table_seconds, records = np.zeros(2), np.zeros(2), 0
        for numbers in batches:
            ids, X = generate_ids(numbers, kind), rng.normal(0, 10, (len(numbers), dim)).round(5).tolist()
            values = [msgspec.json.encode({"id": id_, "point": x}) for id_, x in zip(ids, X, strict=True)]
            keys = [str(id_).encode() for id_ in ids]
            records += len(values)
            with accumulate_time(events_seconds):
                rejects = events.apply_records(sketch, RecordBatch(values), as_events)
            with accumulate_time(table_seconds):
                rejects += table.apply_records(index, RecordBatch(values, keys), as_table)
                if records % COMMIT_EVERY == 0:
                    index.commit()
            assert not rejects
        with accumulate_time(table_seconds):
            index.commit()
        return format_rates(records, events_seconds, table_seconds)

    with directory:
        with SketchTable(dim, path=directory.name) as index:
            measure_phase(index, [np.arange(BATCH)] * 8)  # loads the kernels
            index.clear()
            new = measure_phase(
                index, (np.arange(start, min(start + BATCH, count)) for start in range(0, count, BATCH))
            )
            moved = measure_phase(
                index, (rng.integers(count, size=BATCH) for _ in range(0, count // 5, BATCH))
            )
        opening = np.zeros(2)
        with accumulate_time(opening), SketchTable(dim, path=directory.name) as reopened:
            assert len(reopened) == count
        assert reopened.sketch == index.sketch
    peak = get_peak_bytes()
    return (
        f"| {kind} | new ids | {new} | {peak / 1e6:.0f} | {opening[0]:.1f} / {opening[1]:.1f} |\n"
        f"| {kind} | updates at random | {moved} | | |"
    )


def open_shards(name, address, directory, live_count, dim, stack):
    """Return a plain table shard, and one with a changelog and a window of `live_count` milliseconds."""
    settings = {
        "name": name,
        "mode": "table",
        "points": {"dim": dim},
        "kafka": {"bootstrap.servers": address},
    }
    expiry_settings = {"window": f"{live_count}ms", "records": {"timestamp": "ts"}, "changelog": True}
    shards = []
    for number, config in enumerate(map(make_config, (settings, settings | expiry_settings))):
        identity = StreamIdentity(config.compute_fingerprint(), window=config.window_seconds)
        shards.append(
            stack.enter_context(closing(table.TableShard(config, identity, 0, directory / str(number))))
        )
    admin = connection.create_admin_client(config)
    prepare_changelog_topic(config, admin)
    ChangelogWriter(config, admin, 0).attach_shard(shards[1], ChangelogReader(config, identity, 0))
    return shards


def measure_expiry(kind, count, dim, address):
    """Apply `count` new ids, and then as many updates of recent ids, to both shards in turn.

    A record arrives each simulated millisecond, up to a tenth of the window late. The window holds a fifth of
    `count` records, so most of the new ids also expire during the measurement.
    """
    rng, live_count, rows = np.random.default_rng(0), count // 5, []
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        shards = open_shards(f"bench-{kind}", address, Path(name), live_count, dim, stack)
        position = 0
        for phase, record_count in (("warm-up", 8 * BATCH), ("new ids", count), ("updates at random", count)):
            seconds, first_position = np.zeros((2, 2)), position
            while position < first_position + record_count:
                clock = np.arange(position, position := position + BATCH)
                is_update = phase == "updates at random"
                numbers = first_position - 1 - rng.integers(live_count, size=BATCH) if is_update else clock
                ids, X = generate_ids(numbers, kind), rng.normal(0, 10, (BATCH, dim)).round(5).tolist()
                timestamps = (START_MS + clock - rng.integers(live_count // 10, size=BATCH)).tolist()
                values = [
                    msgspec.json.encode({"id": id_, "point": x, "ts": timestamp})
                    for id_, x, timestamp in zip(ids, X, timestamps, strict=True)
                ]
                keys = [str(id_).encode() for id_ in ids]
                for shard, shard_seconds in zip(shards, seconds, strict=True):
                    with accumulate_time(shard_seconds):
                        rejects = shard.apply_batch(ShardBatch(0, RecordBatch(values, keys), {0: position}))
                        shard.advance_cutoff(START_MS + position - live_count)
                        if position % COMMIT_EVERY == 0 or position >= first_position + record_count:
                            shard.commit()
                    assert not rejects
            disk_bytes = sum(path.stat().st_size for path in Path(name, "1").rglob("*.sqlite*"))
            rates = format_rates(position - first_position, *seconds)
            rows.append(
                f"| {kind} | {phase} | {rates} | {len(shards[1].sketch):,} | {disk_bytes / 1e6:.0f} |"
            )
    return "\n".join(rows[1:])


def print_table(header, measure, kinds, *arguments):
    print(f"\n| {' | '.join(header)} |\n|" + "---|" * len(header))
    for kind in kinds:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # for a separate peak RSS
            print(pool.apply(measure, (kind, *arguments)), flush=True)


@click.command(context_settings={"show_default": True})
@click.option("--ids", "count", default=10_000_000, type=click.IntRange(BATCH))
@click.option("--dim", default=2, type=click.IntRange(1))
@click.option("--kind", "kinds", default=KINDS, type=click.Choice(KINDS), multiple=True)
@click.option("--part", "parts", default=PARTS, type=click.Choice(PARTS), multiple=True)
@click.option("--quick", is_flag=True, help=f"Use {QUICK_ID_COUNT:,} ids, to check that it runs.")
def main(count, dim, kinds, parts, quick):
    count = QUICK_ID_COUNT if quick else count
    print(f"{count:,} ids, d = {dim}. Each pair is by CPU time / by wall time.")
    if "events" in parts:
        header = "ids", "records", "events, M/s", "table, M/s", "ratio", "peak RSS, MB", "reopening, s"
        print_table(header, measure_id_kind, kinds, count, dim)
    if "expiry" in parts:
        header = (
            "ids",
            "records",
            "table, M/s",
            "with expiry and changelog, M/s",
            "ratio",
            "live ids",
            "index, MB",
        )
        with tempfile.TemporaryDirectory() as name:
            broker = Broker(Path(name))
            try:
                broker.start()
                print_table(header, measure_expiry, kinds, count, dim, broker.address)
            finally:
                broker.stop()


if __name__ == "__main__":
    main()
