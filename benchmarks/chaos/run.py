"""One run: traffic throughout, bursts of faults with a recovery after each, and then the final checks."""

import itertools
import logging
import random
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.cimpl import NewTopic

from benchmarks.chaos.checks import (
    Report,
    check_history,
    check_idle_expiry,
    check_output,
    check_query,
    check_replication,
    check_state,
)
from benchmarks.chaos.cluster import (
    PARTITIONS,
    SHARDS,
    WORKERS,
    Cluster,
    StalledError,
    wait_until,
)
from benchmarks.chaos.events_workload import EventsWorkload
from benchmarks.chaos.faults import (
    FAULTS,
    FaultContext,
    abort_transaction,
    delete_directory,
    delete_topic_head,
    get_fault_kinds,
    plan_bursts,
    sample_obsolete_offsets,
)
from benchmarks.chaos.table_workload import CompactedTableWorkload, TableWorkload
from benchmarks.chaos.traffic import LoadGenerator, Subscriber, covers_offsets
from benchmarks.chaos.window_workload import AppendTimeWindowWorkload, WindowWorkload
from benchmarks.chaos.workload import Workload
from streamproc.errors import UserError
from streamproc.kafka.topic_creation import create_topics
from streamproc.kafka.topics import prepare_topics

log = logging.getLogger(__name__)

WORKLOADS = {
    each.name: each
    for each in (
        EventsWorkload,
        TableWorkload,
        CompactedTableWorkload,
        WindowWorkload,
        AppendTimeWindowWorkload,
    )
}
SECONDS_PER_FAULT = 4.0  # roughly; it sets the rate of events, which flow for as long as the faults last


def run_chaos(
    workload: Workload,
    directory: Path,
    *,
    seed: int,
    faults: int,
    events: int,
    brokers: int = 1,
    kinds: Sequence[str] = (),
) -> Report:
    kinds = kinds or get_fault_kinds(workload, brokers)
    report, rng, start = Report(), random.Random(seed), time.monotonic()
    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Cluster(directory, workload.format_settings(), brokers)))
        cluster.start_brokers()
        wait_until("every broker", lambda: len(cluster.admin.list_topics(timeout=2).brokers) == brokers)
        settings = workload.topic_config | {"min.insync.replicas": str(brokers // 2 + 1)}
        create_topics(
            cluster.admin, [NewTopic(cluster.config.topics.events, PARTITIONS, brokers, config=settings)]
        )
        prepare_topics(cluster.config)

        load_generator, subscriber = (
            LoadGenerator(cluster, workload, events / (SECONDS_PER_FAULT * faults)),
            Subscriber(cluster),
        )
        context = FaultContext(cluster, workload, load_generator, subscriber)
        threads = stack.enter_context(ThreadPoolExecutor(16))
        stack.callback(setattr, load_generator, "stop_at", 0)
        stack.callback(setattr, subscriber, "stopped", True)
        generator_task, subscriber_task = threads.submit(load_generator.run), threads.submit(subscriber.run)

        def wait_for_recovery() -> float:
            """Wait for a clustering of all that has been written by now, and return how long that took."""
            start_time, written = (
                time.monotonic(),
                wait_until("the first events", lambda: load_generator.written),
            )

            def has_recovered() -> bool:
                for task in filter(Future.done, (generator_task, subscriber_task)):
                    task.result()
                cluster.replace_exited_workers()
                return covers_offsets(subscriber.latest, written)

            wait_until(f"a clustering that covers {written}", has_recovered)
            return time.monotonic() - start_time

        try:
            check_replication(report, cluster)
            for _ in range(WORKERS):
                cluster.add_worker()
            wait_for_recovery()
            cluster.wait_for_members()
            recoveries = []
            for burst in plan_bursts(kinds, faults, rng):
                sample_obsolete_offsets(context)
                seeds = [rng.getrandbits(64) for _ in burst]
                for kind in threads.map(_inject_fault, itertools.repeat(context), burst, seeds):
                    report.faults[kind] += 1
                recoveries.append(wait_for_recovery())
                log.info("recovered in %.1f s", recoveries[-1])
            if workload.mode == "window":  # only expired records may be deleted
                wait_until("the first expiry", lambda: any(subscriber.latest["tails"].values()))
            sample_obsolete_offsets(context)
            # Whatever the bursts did, finish with no disk left and the head of the topic deleted.
            cluster.stop_all_workers(delete_directory)
            if "retention" not in workload.excluded_faults:
                delete_topic_head(context, rng)
            for _ in range(WORKERS):
                cluster.add_worker()
            recoveries.append(wait_for_recovery())
            load_generator.stop_at = events
            generator_task.result()
            check_output(report, subscriber, recoveries)
            abort_transaction(context, rng)  # so that every partition ends in records that no worker is given
            check_query(report, context)
            check_state(report, context)
            check_history(report, context)
            if workload.window_seconds:
                check_idle_expiry(report, context)
        except (StalledError, UserError, KafkaException) as error:
            report.problems.append(f"the run was aborted: {error}")

        regressions = subscriber.regressions
        report.record_check("regressions", "; ".join(regressions[:3]) or "none", not regressions)
        report.facts["bad exits"] = str(len(cluster.problems) or "none")
        report.problems += cluster.problems
    counts = ", ".join(f"{report.faults[kind]} {kind}" for kind in kinds)
    report.facts = {
        "run": f"{workload.name}{' with keys' * workload.is_keyed}, seed {seed}, "
        f"{brokers} broker{'s' * (brokers > 1)}, {WORKERS} workers, "
        f"{SHARDS} shards, {PARTITIONS} to {load_generator.partitions} partitions, "
        f"{workload.event_count:,} events, {time.monotonic() - start:.0f} s",
        "faults": f"{report.faults.total()}: {counts}",
        "hits": f"{len(context.torn)} of {report.faults['kill in checkpoint']} kills interrupted a checkpoint; "
        f"{len(context.superseded_leaders)} paused leaders resumed after a successor had published",
    } | report.facts
    return report


def _inject_fault(context: FaultContext, kind: str, seed: int) -> str:
    rng = random.Random(seed)
    time.sleep(rng.uniform(0, 2))
    log.info("%s begins", kind)
    log.info("%s is over: %s", kind, FAULTS[kind](context, rng))
    return kind
