"""The faults. Each runs in a thread of its own, restores the cluster, and returns a description of its effect."""

import itertools
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from confluent_kafka import OFFSET_END, Consumer, TopicPartition
from confluent_kafka.admin import NewPartitions

from benchmarks.chaos.cluster import (
    SESSION_SECONDS,
    SHARDS,
    TIMEOUT_SECONDS,
    Cluster,
    StalledError,
    Worker,
    wait_until,
)
from benchmarks.chaos.traffic import EventWriter, LoadGenerator, Subscriber, covers_offsets, open_consumer
from benchmarks.chaos.workload import Workload
from streamproc.admin.status import MANIFEST_CONSUMER_PROPERTIES, read_latest_header
from streamproc.interfaces import LEADER_SHARD
from streamproc.kafka.connection import create_consumer
from streamproc.pipeline.persistence.chunks import MANIFEST_KEY

FAULT_TIMEOUT_SECONDS = 10.0
BROKER_FAULT_PERIOD = 5  # starting a JVM is expensive, so a broker fails only in one of so many rounds
DRAIN_SECONDS = 0.3  # for what a stopped worker had already sent to reach a reader


@dataclass
class FaultContext:
    cluster: Cluster
    workload: Workload
    load_generator: LoadGenerator
    subscriber: Subscriber
    torn: list[Worker] = field(default_factory=list)  # killed between a checkpoint's chunks and its manifest
    superseded_leaders: list[Worker] = field(default_factory=list)  # resumed after a successor had published
    # After each recovery, the offsets below which no shard needs the events topic.
    obsolete_offsets: list[dict[int, int]] = field(default_factory=list)


Fault = Callable[[FaultContext, random.Random], str]


def kill_worker(context: FaultContext, rng: random.Random) -> str:
    worker, shards = context.cluster.claim_worker(rng, rng.choice([LEADER_SHARD, None]))
    context.cluster.stop_worker(worker, signal.SIGKILL)
    context.cluster.add_worker()
    return f"{worker.name} with {shards}"


def lose_disk(context: FaultContext, rng: random.Random) -> str:
    worker, shards = context.cluster.claim_worker(rng, rng.choice([LEADER_SHARD, None]))
    damage_data = rng.choice([delete_directory, _truncate_index])
    context.cluster.stop_worker(worker, signal.SIGKILL, damage_data)
    context.cluster.add_worker()
    return f"{worker.name} with {shards}, by {damage_data.__name__}"


def delete_directory(data_directory: Path) -> None:
    shutil.rmtree(data_directory, ignore_errors=True)


def _truncate_index(data_directory: Path) -> None:
    for file in data_directory.rglob("index.sqlite*"):
        os.truncate(file, file.stat().st_size // 2)


def kill_in_checkpoint(context: FaultContext, rng: random.Random) -> str:
    """Freeze a worker at each chunk that it writes, and kill it the first time that no manifest follows."""
    cluster = context.cluster
    worker, shards = cluster.claim_worker(rng)
    deadline = time.monotonic() + FAULT_TIMEOUT_SECONDS
    unfinished: dict[int, bytes] = {}
    with open_consumer(cluster, cluster.config.topics.state, shards, OFFSET_END) as consumer:
        while not unfinished and time.monotonic() < deadline:
            if _track_checkpoint_record(consumer, unfinished, 0.1) and unfinished:
                worker.process.send_signal(signal.SIGSTOP)
                _drain_checkpoint_records(consumer, unfinished)
                if not unfinished:
                    worker.process.send_signal(signal.SIGCONT)
        cluster.stop_worker(worker, signal.SIGKILL)
        caught = dict(unfinished)
        _drain_checkpoint_records(consumer, unfinished)
    if torn := caught.items() & unfinished.items():
        context.torn.append(worker)
    cluster.add_worker()
    return f"{worker.name} with {shards}, {'torn' if torn else 'not torn'}"


def _track_checkpoint_record(consumer: Consumer, unfinished: dict[int, bytes], seconds: float) -> bool:
    """Read one record, keeping by shard the hash of a checkpoint that has chunks but no manifest yet."""
    if (message := consumer.poll(seconds)) is None or message.error() is not None:
        return False
    shard, key = message.partition() or 0, message.key() or b""
    if key == MANIFEST_KEY:
        unfinished.pop(shard, None)
    else:
        unfinished[shard] = key.partition(b"/")[0]
    return True


def _drain_checkpoint_records(consumer: Consumer, unfinished: dict[int, bytes]) -> None:
    deadline = time.monotonic() + DRAIN_SECONDS
    while _track_checkpoint_record(consumer, unfinished, 0.05) or time.monotonic() < deadline:
        pass


def pause_worker(context: FaultContext, rng: random.Random, shard: int | None = None) -> str:
    """Suspend a worker until its shards are reassigned, then resume it with its stale assignment."""
    cluster = context.cluster
    worker, shards = cluster.claim_worker(rng, shard)
    worker.process.send_signal(signal.SIGSTOP)
    time.sleep(SESSION_SECONDS)
    wait_until(f"the session of {worker.name} to end", lambda: worker not in cluster.get_members())
    # Resume after a successor has published, the worst case. Overlapping faults can prevent that.
    seen, deadline = len(context.subscriber.arrivals), time.monotonic() + FAULT_TIMEOUT_SECONDS
    while (
        not (was_superseded := len(context.subscriber.arrivals) >= seen + 2) and time.monotonic() < deadline
    ):
        time.sleep(0.1)
    if was_superseded and LEADER_SHARD in shards:
        context.superseded_leaders.append(worker)
    worker.process.send_signal(signal.SIGCONT)
    worker.claimed = False
    return f"{worker.name} with {shards}, {'superseded' if was_superseded else 'not superseded'}"


def add_and_remove_worker(context: FaultContext, rng: random.Random) -> str:
    """Start one more worker and, once it has joined the group, stop one."""
    cluster = context.cluster
    new_worker = cluster.add_worker()
    wait_until(
        f"{new_worker.name} to join",
        lambda: new_worker not in cluster.workers or new_worker in cluster.get_members(),
    )
    time.sleep(rng.uniform(0, 2))
    worker, shards = cluster.claim_worker(rng)
    cluster.stop_worker(worker, signal.SIGTERM)
    return f"{new_worker.name} came, {worker.name} left with {shards}"


def restart_worker(context: FaultContext, rng: random.Random) -> str:
    worker, shards = context.cluster.claim_worker(rng, rng.choice([LEADER_SHARD, None]))
    context.cluster.stop_worker(worker, signal.SIGTERM)
    time.sleep(rng.uniform(0, 2))
    context.cluster.add_worker()
    return f"{worker.name} with {shards}"


def restart_broker(context: FaultContext, rng: random.Random) -> str:
    """Restart each broker in turn."""
    signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    with context.cluster.broker_lock:
        for node in context.cluster.brokers:
            context.cluster.restart_broker(node, signal_number)
    return f"by {signal_number.name}"


def kill_broker(context: FaultContext, rng: random.Random, topic: str | None = None) -> str:
    """Kill a partition's leader, and restart it only after later events have been published."""
    cluster, topics = context.cluster, context.cluster.config.topics
    if len(cluster.brokers) == 1:
        raise StalledError("killing a broker requires replicas; pass --brokers 3")
    topic = topic or rng.choice([topics.events, topics.state, topics.clusterings])

    def wait_for_progress() -> None:
        before = context.load_generator.written
        wait_until("events to be written without it", lambda: context.load_generator.written != before)
        written = context.load_generator.written

        def is_published() -> bool:
            cluster.replace_exited_workers()
            return covers_offsets(context.subscriber.latest, written)

        wait_until("a clustering without it", is_published)

    with cluster.broker_lock:
        found = wait_until(
            "the leaders", lambda: cluster.admin.list_topics(topic, 2).topics[topic].partitions
        )
        partition, kill_time = rng.choice(sorted(found)), time.monotonic()
        cluster.restart_broker(node := found[partition].leader, signal.SIGKILL, wait_for_progress)
    return (
        f"broker {node}, which led {topic}/{partition}, was back after {time.monotonic() - kill_time:.0f} s"
    )


def abort_transaction(context: FaultContext, rng: random.Random) -> str:
    """Write events in a transaction that blocks readers for a while and is then aborted."""
    name = f"decoy-{rng.getrandbits(64):x}"
    writer = EventWriter(context.cluster, name)
    writer.begin_transaction()
    writer.write(context.workload.generate_aborted_records(context.load_generator.partitions, rng))
    time.sleep(rng.uniform(0, 2))
    if rng.random() < 0.5:
        writer.abort_transaction()
        return "by its producer"
    EventWriter(context.cluster, name)
    return "by its producer's successor"


def add_partition(context: FaultContext, _rng: random.Random) -> str:
    admin, topic = context.cluster.admin, context.cluster.config.topics.events
    with context.cluster.broker_lock:
        expected_count = context.load_generator.partitions + 1

        def is_partition_added() -> bool:
            if len(admin.list_topics(topic, 2).topics[topic].partitions) >= expected_count:
                return True
            admin.create_partitions([NewPartitions(topic, expected_count)], request_timeout=5)[topic].result()
            return False

        wait_until("a new partition", is_partition_added)
        context.load_generator.partitions = expected_count
    return f"now {expected_count}"


def sample_obsolete_offsets(context: FaultContext) -> None:
    """Record the offsets of the checkpoints, or in window mode the start of the window."""
    config = context.cluster.config

    def read_offsets() -> list[dict[int, int]] | None:
        with closing(create_consumer(config, MANIFEST_CONSUMER_PROPERTIES)) as consumer:
            found = [read_latest_header(consumer, config.topics.state, shard) for shard in range(SHARDS)]
        headers = [latest[0] for latest in found if latest]
        return [h.span.tails if h.span else h.offsets for h in headers] if all(found) else None

    by_shard = wait_until("a checkpoint of every shard", read_offsets)
    context.obsolete_offsets.append({key: offset for offsets in by_shard for key, offset in offsets.items()})


def delete_topic_head(context: FaultContext, _rng: random.Random) -> str:
    """Delete the events that were obsolete at the last recovery, as retention would."""
    cluster, offsets = context.cluster, context.obsolete_offsets[-1]
    request = [TopicPartition(cluster.config.topics.events, *item) for item in offsets.items()]

    def delete_records() -> bool:
        cluster.admin.list_topics(cluster.config.topics.events, 2)  # finds the current leaders
        futures = cluster.admin.delete_records(request, request_timeout=10)
        return all(future.result(TIMEOUT_SECONDS) for future in futures.values())

    wait_until("the deletion of the first events", delete_records)
    return f"below {offsets}"


def send_invalid_records(context: FaultContext, _rng: random.Random) -> str:
    context.load_generator.extra_batches.put(context.workload.generate_invalid_records)
    return "queued"


# Kafka's own topics have one partition here, so its leader is the coordinator.
_NEED_REPLICAS: dict[str, Fault] = {
    "partition leader": kill_broker,
    "group coordinator": partial(kill_broker, topic="__consumer_offsets"),
    "transaction coordinator": partial(kill_broker, topic="__transaction_state"),
}
FAULTS: dict[str, Fault] = {
    "kill": kill_worker,
    "kill in checkpoint": kill_in_checkpoint,
    "pause": pause_worker,
    "pause leader": partial(pause_worker, shard=LEADER_SHARD),
    "join": add_and_remove_worker,
    "leave": restart_worker,
    "broker restart": restart_broker,
    "aborted transaction": abort_transaction,
    "added partition": add_partition,
    "invalid records": send_invalid_records,
    "lost disk": lose_disk,
    "retention": delete_topic_head,
    **_NEED_REPLICAS,
}


def get_fault_kinds(workload: Workload, brokers: int = 1) -> list[str]:
    """Return the kinds of fault that apply to `workload` on a cluster of `brokers` brokers."""
    excluded = (*workload.excluded_faults, *(_NEED_REPLICAS if brokers == 1 else ()))
    return [kind for kind in FAULTS if kind not in excluded]


def plan_bursts(choice: Sequence[str], count: int, rng: random.Random) -> list[list[str]]:
    """`count` faults in groups that overlap in time. Every kind comes once before any comes again."""
    kinds: list[str] = []
    cheap_kinds = [kind for kind in choice if kind not in ("broker restart", *_NEED_REPLICAS)] or choice
    for round_kinds in itertools.cycle([choice, *[cheap_kinds] * (BROKER_FAULT_PERIOD - 1)]):
        if len(kinds) >= count:
            break
        kinds += rng.sample(round_kinds, len(round_kinds))
    groups, kinds = [], kinds[:count]
    while kinds:
        size = rng.randint(4, 8)
        groups.append(kinds[:size])
        del kinds[:size]
    return groups
