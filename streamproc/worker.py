"""Runs the pipeline on Kafka, and restarts it from the checkpoints after a transient failure."""

import gc
import logging
import threading
import time
from contextlib import closing

import numpy as np
import tenacity
from confluent_kafka import KafkaException

from sketches import Sketch
from streamproc import solver_options
from streamproc.checkpoint import StreamIdentity
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError, UserError
from streamproc.kafka import connection
from streamproc.kafka.topics import TopicGuard, prepare_topics
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.app import Processor
from streamproc.pipeline.consumers.source import KafkaSource
from streamproc.pipeline.decoders.dispatch import validate_record_format
from streamproc.pipeline.modes.restore import create_empty_sketch
from streamproc.pipeline.persistence.topic_store import TopicStore
from streamproc.pipeline.queries.agent import QueryAgent
from streamproc.pipeline.queries.drift import DriftTracker
from streamproc.pipeline.shard_factory import ShardFactory
from streamproc.pipeline.sinks.labeller import run_labeller
from streamproc.pipeline.sinks.topics import KafkaResultSink
from streamproc.pipeline.sketch_agent import SketchAgent

log = logging.getLogger(__name__)

GC_THRESHOLD_OBJECTS = 1_000_000
GC_INTERVAL_SECONDS = 30.0
RETRY_DELAY_SECONDS = 1.0
STARTUP_TIMEOUT_SECONDS = 120.0  # for brokers that start at the same time as the worker


def run_worker(config: Config, stop: threading.Event, monitor: Monitor | None = None) -> None:
    """Create missing topics, then ingest events, publish clusterings and answer queries.

    Args:
        config: The stream's configuration.
        stop: When it is set, the worker writes a final checkpoint and returns.
        monitor: Receives the worker's progress.

    Raises:
        UserError: A setting, a topic or the stored state is unusable, or Kafka has failed permanently.
    """
    create_empty_sketch(config)  # validates the settings before any topic is created
    solver_options.validate_record_size(config.clustering.k, config.points.dim)
    validate_record_format(config)
    # Every record is a GC-tracked object that lives for one batch. At the default threshold, cycle detection
    # takes longer than all other work, so the collector runs on a timer instead.
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD_OBJECTS)
    try:
        _run_with_restarts(config, stop, monitor or Monitor())
    except KafkaException as error:
        raise UserError(
            f"Kafka at {config.kafka['bootstrap.servers']} failed: {connection.describe_error(error)}. "
            "Check the broker and start the worker again; it resumes from its last checkpoint"
        ) from None
    finally:
        gc.set_threshold(*thresholds)


def _run_with_restarts(config: Config, stop: threading.Event, monitor: Monitor) -> None:
    """Handle a transient error that outlasts the clients' retries like a crash: resume from the checkpoints."""
    if (identity := _wait_for_topics(config, stop)) is None:
        return
    guard = TopicGuard(config, identity)
    _load_kernels(config)
    while True:
        try:
            return _run_pipeline(config, identity, guard, stop, monitor)
        except (KafkaException, KafkaUnavailableError) as error:
            cause = connection.describe_transient_error(error)
            if stop.is_set():
                return log.warning("Stopped with no last checkpoint, which costs only a replay: %s", cause)
            log.warning("Joining again, from the last checkpoints: %s", cause)
        except UserError:
            guard.check_topics()  # a recreated topic also causes lost offsets, and is the more specific error
            raise
        guard.check_topics()
        gc.collect()
        stop.wait(RETRY_DELAY_SECONDS)


def _wait_for_topics(config: Config, stop: threading.Event) -> StreamIdentity | None:
    """Prepare the topics, retrying while the brokers may be starting. Return None if `stop` is set first."""

    def log_retry(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, KafkaException | KafkaUnavailableError)
        remaining_seconds = STARTUP_TIMEOUT_SECONDS - (state.seconds_since_start or 0)
        # `describe_transient_error` raises a permanent error, which ends the retries.
        log.warning(
            "Trying for %.0f s more: %s", remaining_seconds, connection.describe_transient_error(error)
        )

    def sleep_unless_stopped(seconds: float) -> None:
        stop.wait(seconds)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((KafkaException, KafkaUnavailableError)),
        stop=tenacity.stop_after_delay(STARTUP_TIMEOUT_SECONDS),
        wait=tenacity.wait_fixed(RETRY_DELAY_SECONDS),
        before_sleep=log_retry,
        sleep=sleep_unless_stopped,
        reraise=True,
    )
    return retrying(lambda: None if stop.is_set() else prepare_topics(config))


def _load_kernels(config: Config) -> None:
    """Compile or load the kernels now, so that a standby does not start to compile during a failover."""
    sketch = Sketch(2, dtype=create_empty_sketch(config).settings.dtype, max_k=1)
    points = np.random.default_rng(0).integers(127, size=(30_000, 2))
    sketch.insert(points)
    sketch.insert(points[:1], ids=["text"])
    previous = sketch.cluster(2)
    # A refit compiles the kernel that moves centres only if the points have changed.
    sketch.insert(points // 2)
    (sketch + sketch).cluster(2, previous=previous)


def _run_pipeline(
    config: Config, identity: StreamIdentity, guard: TopicGuard, stop: threading.Event, monitor: Monitor
) -> None:
    store, sink = TopicStore(config), KafkaResultSink(config, identity, guard, monitor)
    sketch_agent = SketchAgent(
        config, sink, store, shard_count=config.shards, scheduled=True, monitor=monitor
    )
    factory = ShardFactory(config, identity, store)
    source = KafkaSource(config, factory, guard, monitor, sink.write_refusal)
    # Closing the source reassigns the shards, so their checkpoints are written and their indexes closed first.
    with (
        run_labeller(config, identity, monitor) as check_labeller,
        closing(source),
        closing(factory),
        closing(DriftTracker(config)) as drift_tracker,
        Processor(config.name, sketch_agent, QueryAgent(config, sink, monitor, drift_tracker)) as processor,
    ):
        log.info("Connected to %s; waiting for shards of %s", config.kafka["bootstrap.servers"], config.name)
        next_gc_at = time.monotonic() + GC_INTERVAL_SECONDS
        while not stop.is_set():
            monitor.record_heartbeat()
            for message in source.poll():
                processor.put(message)
            processor.raise_if_failed()
            check_labeller()
            if time.monotonic() >= next_gc_at:
                gc.collect()
                next_gc_at = time.monotonic() + GC_INTERVAL_SECONDS
        processor.save_checkpoints()
        sink.flush()
    log.info("Stopped; all that was read is in a checkpoint")
