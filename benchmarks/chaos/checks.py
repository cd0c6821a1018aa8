"""What must hold at the end of a run."""

import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.chaos.cluster import SHARDS, TIMEOUT_SECONDS, Cluster, StalledError, wait_until
from benchmarks.chaos.faults import FaultContext
from benchmarks.chaos.table_workload import CompactedTableWorkload
from benchmarks.chaos.traffic import Subscriber, read_committed_records
from benchmarks.chaos.window_workload import AppendTimeWindowWorkload
from benchmarks.chaos.workload import KEYS, Row
from streamproc.checkpoint import find_lagging_partition
from streamproc.client import Client
from streamproc.kafka.history import fetch_first_offsets
from streamproc.kafka.scan import fetch_watermarks, open_scan_consumer, scan_forward
from streamproc.kafka.topics import fetch_topic_settings, prepare_topics
from streamproc.pipeline.modes.restore import load_shard
from streamproc.pipeline.persistence.topic_store import TopicStore

MAX_EXPIRY_DELAY_SECONDS = 5.0  # between a point's expiry time and the first query that omits it


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def record_check(self, name: str, fact: str, passed: bool) -> None:
        self.facts[name] = fact
        if not passed:
            self.problems.append(f"{name}: {fact}")

    def __str__(self) -> str:
        lines = [f"{name:<12} {fact}" for name, fact in self.facts.items()]
        return "\n".join(lines + ([f"FAILED       {each}" for each in self.problems] or ["PASSED"]))


def check_replication(report: Report, cluster: Cluster) -> None:
    found = {
        (
            len(topic.partitions[0].replicas),
            fetch_topic_settings(cluster.admin, name)["min.insync.replicas"].value,
        )
        for name, topic in wait_until(
            "the topics", lambda: cluster.admin.list_topics(timeout=2)
        ).topics.items()
        if name.startswith(f"{cluster.config.name}.") and topic.partitions
    }
    report.record_check(
        "replication",
        "; ".join(f"{replicas} of each topic, {needed} for a write" for replicas, needed in sorted(found)),
        found == {(3, "2") if len(cluster.brokers) == 3 else (1, "1")},
    )


def check_output(report: Report, subscriber: Subscriber, recoveries: list[float]) -> None:
    arrivals = list(subscriber.arrivals)
    longest_gap = max(later - earlier for earlier, later in itertools.pairwise([*arrivals, time.monotonic()]))
    report.record_check(
        "output",
        f"{len(arrivals)} clusterings, longest silence {longest_gap:.1f} s; caught up after each of "
        f"{len(recoveries)} bursts, within {max(recoveries):.1f} s",
        longest_gap <= TIMEOUT_SECONDS,
    )


def check_query(report: Report, context: FaultContext) -> None:
    workload, query_time = context.workload, time.time()
    key = KEYS[0] if workload.is_keyed else None
    answer = Client(context.cluster.config).query(timeout=TIMEOUT_SECONDS, key=key)
    is_complete = find_lagging_partition(answer.offsets, context.load_generator.written) is None
    cutoff = answer.cutoff.timestamp() if answer.cutoff else None
    expected_count = sum(key in (None, row.key) for row in _list_live_rows(context, [cutoff] * SHARDS))
    report.record_check(
        "final query",
        f"{'covers' if is_complete else 'misses'} the last events; {answer.points:,} points of {expected_count:,}, "
        f"{answer.rejected} rejected, {answer.unmatched_deletes} unmatched, {answer.repeated_items} repeated",
        is_complete
        and answer.points == expected_count
        and answer.rejected == workload.reject_count
        and answer.unmatched_deletes == answer.repeated_items == 0,
    )
    if workload.window_seconds:
        delay = query_time - workload.window_seconds - (cutoff or 0)
        report.record_check(
            "cutoff",
            f"{workload.window_seconds + delay:.1f} s before the query, for a window of {workload.window_seconds:g} s",
            query_time - time.time() <= delay <= MAX_EXPIRY_DELAY_SECONDS,
        )


def check_state(report: Report, context: FaultContext) -> None:
    cluster, workload = context.cluster, context.workload
    cluster.stop_all_workers()
    config, store = cluster.config, TopicStore(cluster.config)
    identity = prepare_topics(config)
    shards = [load_shard(config, identity, number, store) for number in range(SHARDS)]
    if not all(shard.is_stored for shard in shards):
        raise StalledError("a shard has no checkpoint")
    merged = sum((shard.sketch for shard in shards[1:]), shards[0].sketch)
    rows = _list_live_rows(context, [shard.header.cutoff for shard in shards])
    expected = workload.build_expected_sketch(rows)
    # The bytes of a large key depend on whether it was once larger, so keyed sketches are compared by value.
    is_identical = merged == expected if workload.is_keyed else merged.to_bytes() == expected.to_bytes()
    report.record_check(
        "sketch",
        f"{merged.count:,} points in {len(merged.to_bytes()):,} bytes, "
        f"{'identical to' if is_identical else 'unlike'} the offline one of {len(rows):,} points",
        is_identical and merged.count > 0,
    )
    counted, reported = sum(shard.header.rejected for shard in shards), _count_reported_rejects(cluster)
    report.record_check(
        "rejected",
        f"{workload.reject_count} written, {counted} in the checkpoints, {reported} on the rejected topic",
        workload.reject_count == counted == reported,
    )


def check_history(report: Report, context: FaultContext) -> None:
    """Check that Kafka did remove events, and that the shards of a table were restored from the right source."""
    cluster, workload = context.cluster, context.workload
    is_compacted = isinstance(workload, CompactedTableWorkload)
    if isinstance(workload, CompactedTableWorkload):

        def count_compacted_records() -> Counter[bool] | None:
            messages = read_committed_records(cluster, context.load_generator.written)
            counts = Counter(message.value() is None for message in messages)
            return counts if counts.total() < workload.event_count else None

        remaining = wait_until("the broker to compact the topic", count_compacted_records)
        report.facts["compaction"] = (
            f"left {remaining.total():,} of {workload.event_count:,} records, and {remaining[True]:,} of "
            f"{workload.tombstone_count:,} tombstones; {workload.repeat_count:,} records were delivered twice"
        )
    else:
        deleted_count = sum(fetch_first_offsets(cluster.admin, cluster.config.topics.events).values())
        total_count = sum(context.load_generator.written.values())
        report.record_check(
            "retention", f"deleted {deleted_count:,} of {total_count:,} offsets", deleted_count > 0
        )
    if workload.mode == "table":
        resumed, restored, replayed = (
            cluster.count_log_matches(f"from {source}")
            for source in ("its index", "its changelog", "the beginning")
        )
        report.record_check(
            "indexes",
            f"{resumed} shards resumed from one, {restored} from the changelog, {replayed} replayed the topic; "
            f"{cluster.count_log_matches('index is damaged')} were found damaged, "
            f"{cluster.count_log_matches('keeps tombstones for')} too old",
            replayed > SHARDS if is_compacted else restored >= SHARDS,
        )


def check_idle_expiry(report: Report, context: FaultContext) -> None:
    """With one worker and no more events, every point must expire."""
    context.cluster.add_worker()
    clusterings = context.subscriber.latest_by_key
    wait_until(
        "every point to expire", lambda: not any(each["points"] for each in list(clusterings.values()))
    )
    report.facts["idle topic"] = "every point expired"


def _list_live_rows(context: FaultContext, cutoffs: list[float | None]) -> list[Row]:
    """Return the rows after the cutoff of their shard, which is in Unix seconds."""
    if isinstance(workload := context.workload, AppendTimeWindowWorkload):
        workload.assign_timestamps(read_committed_records(context.cluster, context.load_generator.written))
    cutoffs_ms = [-1 if cutoff is None else round(1000 * cutoff) for cutoff in cutoffs]
    return [row for row in workload.iterate_rows() if row.timestamp_ms > cutoffs_ms[row.partition % SHARDS]]


def _count_reported_rejects(cluster: Cluster) -> int:
    """Distinct records on the rejected topic, where a replay may repeat them."""
    topic = cluster.config.topics.rejected
    with open_scan_consumer(cluster.config) as consumer:
        messages = scan_forward(consumer, topic, 0, *fetch_watermarks(consumer, topic, 0))
        rejects = [json.loads(message.value() or b"") for message in messages]
    return len({(reject["partition"], reject["offset"]) for reject in rejects})
