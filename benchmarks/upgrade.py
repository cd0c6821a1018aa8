"""Check an upgrade from a released commit on real Kafka: python -m benchmarks.upgrade [COMMIT]

In each mode, a worker of the released commit hands its checkpoint, index and sequence to a worker of this
checkout. Then every Python code block in the released documentation runs against this checkout.
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import click
import numpy as np
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient

from benchmarks.chaos.cluster import wait_until
from sketches import Sketch
from streamproc.client import Client
from streamproc.protocol import Clustering
from tests.worker.broker import Broker
from tests.worker.harness import generate_blobs

ROOT = Path(__file__).parent.parent
RELEASED_COMMIT = "b69c230"
TIMEOUT_SECONDS = 300  # each version compiles its kernels on first use
POINT_COUNT = 30_000  # written under each version; enough that the sketch samples
MODE_SETTINGS = {"events": "", "table": "", "window": 'window = "1h"'}


def extract_commit(commit: str, directory: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(directory)
    return directory


def write_config(directory: Path, broker: str, settings: str, point_settings: str) -> Path:
    directory.mkdir()
    path = directory / "streamproc.toml"
    path.write_text(
        f'name = "{directory.name}"\n{settings}\n[kafka]\n"bootstrap.servers" = "{broker}"\n'
        f'[points]\n{point_settings}\n[clustering]\nk = 8\nevery = "500ms"\n[web]\nport = 0\n'
    )
    return path


def start_python(source_root: Path, directory: Path, *arguments: str) -> subprocess.Popen[bytes]:
    """Start Python in `directory`, with the packages of `source_root`."""
    environment = os.environ | {"PYTHONPATH": str(source_root)}
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, env=environment, stdout=subprocess.DEVNULL
    )


@contextmanager
def run_worker(source_root: Path, directory: Path) -> Iterator[None]:
    worker = start_python(source_root, directory, "-m", "streamproc", "worker")
    try:
        yield
    finally:
        worker.terminate()
        exit_status = worker.wait(TIMEOUT_SECONDS)
    assert exit_status == 0, f"the worker of {source_root} exited with status {exit_status}"


def wait_for_points(client: Client, point_count: int) -> Clustering:
    def get_matching_clustering() -> Clustering | None:
        clustering = client.latest()
        return clustering if clustering is not None and clustering.points == point_count else None

    return wait_until(f"a clustering of {point_count} points", get_matching_clustering, TIMEOUT_SECONDS)


def check_handover(mode: str, released_root: Path, directory: Path, admin: AdminClient, broker: str) -> str:
    """Run the released worker and then the current one on one stream, and describe the result."""
    config_path = write_config(directory, broker, f'mode = "{mode}"\n{MODE_SETTINGS[mode]}', "dim = 2")
    X, ids = generate_blobs(2 * POINT_COUNT), np.arange(2 * POINT_COUNT)
    deleted_count = 0 if mode == "window" else POINT_COUNT // 3
    with Client(config_path) as client:
        write_points = client.upsert if mode == "table" else client.insert
        with run_worker(released_root, directory):
            topics = client.config.topics
            wait_until("the topics", lambda: topics.clusterings in admin.list_topics(timeout=5).topics)
            write_points(X[:POINT_COUNT], ids[:POINT_COUNT])
            wait_for_points(client, POINT_COUNT)
        before = wait_for_points(client, POINT_COUNT)
        if mode != "window":  # without the events, only the checkpoint or the index can restore the points
            partitions = [
                TopicPartition(topics.events, partition, OFFSET_END) for partition in before.offsets
            ]
            for future in admin.delete_records(partitions).values():
                future.result()
        with run_worker(ROOT, directory):
            write_points(X[POINT_COUNT:], ids[POINT_COUNT:])
            if deleted_count:
                client.delete(None if mode == "table" else X[:deleted_count], ids[:deleted_count])
            after = wait_for_points(client, len(X) - deleted_count)
            assert start_python(ROOT, directory, "-m", "streamproc", "export", "live.sketch").wait() == 0
        subscription = client.subscribe(from_start=True)
        sequences = [next(subscription).sequence for _ in range(after.sequence)]
    expected = Sketch(dim=2)
    expected.insert(X[deleted_count:], ids[deleted_count:])
    assert Sketch.load(directory / "live.sketch").to_bytes() == expected.to_bytes()
    assert sequences == list(range(1, after.sequence + 1)) and after.sequence > before.sequence
    centers_before = {cluster.id: cluster.center for cluster in before.clusters}
    for cluster in after.clusters:
        assert np.allclose(cluster.center, centers_before[cluster.id], atol=1), f"cluster {cluster.id} moved"
    return (
        f"{mode} mode: the sequence continued from {before.sequence} to {after.sequence}, the cluster ids "
        f"were kept, and the sketch of {after.points:,} points is identical to an offline one"
    )


def run_documented_code(released_root: Path, directory: Path, broker: str) -> str:
    """Run the Python code blocks of each released page, beside a worker of this checkout."""
    write_config(directory, broker, "labels = true", 'columns = ["lon", "lat"]\ngroup = "region"')
    block_count = 0
    with run_worker(ROOT, directory):
        for page in [released_root / "README.md", *sorted(released_root.glob("docs/*.md"))]:
            if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
                exit_status = start_python(ROOT, directory, "-c", "\n".join(blocks)).wait(TIMEOUT_SECONDS)
                assert exit_status == 0, f"the code in {page.name} exited with status {exit_status}"
                block_count += len(blocks)
    return f"all {block_count} Python code blocks of the released documentation ran"


@click.command()
@click.argument("commit", default=RELEASED_COMMIT)
def main(commit: str) -> None:
    with tempfile.TemporaryDirectory(prefix="streamproc-upgrade-") as name:
        directory = Path(name)
        released_root = extract_commit(commit, directory / "released")
        broker = Broker(directory)
        try:
            broker.start()
            admin = AdminClient({"bootstrap.servers": broker.address})
            for mode in MODE_SETTINGS:
                click.echo(check_handover(mode, released_root, directory / mode, admin, broker.address))
            click.echo(run_documented_code(released_root, directory / "documentation", broker.address))
        finally:
            broker.stop()


if __name__ == "__main__":
    main()
