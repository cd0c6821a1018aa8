"""The query agent, which turns snapshots of the sketch into scheduled clusterings and answers."""

import logging
import math
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import cast

from msgspec.structs import replace

from sketches.clustering.deadline import time_limit
from streamproc.config import Config
from streamproc.errors import KafkaUnavailableError
from streamproc.interfaces import ResultSink
from streamproc.monitoring.monitor import Monitor
from streamproc.pipeline.queries.drift import DriftTracker
from streamproc.pipeline.queries.keyed import KeyedResultSink, KeyedSequences, build_key_record
from streamproc.pipeline.queries.sequence import ClusteringSequence, add_window_warning, build_base_record
from streamproc.protocol import (
    MAX_QUERY_SECONDS,
    SOLVER_TIMEOUT_SECONDS,
    Answer,
    Clustering,
    Query,
    QueryOptions,
    Refusal,
    resolve_key,
)
from streamproc.results import QUERY_ERRORS, execute_query
from streamproc.snapshot import KeyedSnapshot, SketchSnapshot
from streamproc.solver_options import apply_defaults, get_solver_arguments

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TakeoverJob:
    """Fence other publishers and continue their sequence. The result is its last clustering."""

    done: Future[Clustering | None] = field(default_factory=Future)


@dataclass(frozen=True)
class PublishJob:
    """Publish the next clustering. After a failure, a `TakeoverJob` must precede the next `PublishJob`."""

    snapshot: SketchSnapshot | KeyedSnapshot  # with keys: those that changed since the previous job
    done: Future[Clustering | None] = field(default_factory=Future)
    timeout_seconds: float = math.inf  # keys that are unsolved by then are left to the next job


@dataclass(frozen=True)
class AnswerJob:
    """Answer queries that have equal options, with one solve."""

    snapshot: SketchSnapshot | KeyedSnapshot
    queries: list[Query]
    cancelled: threading.Event = field(default_factory=threading.Event)
    done: Future[None] = field(default_factory=Future)


Job = TakeoverJob | PublishJob | AnswerJob


class QueryAgent:
    """Runs jobs on two threads: one calls `run_sequence_job`, and the other calls `run_answer_job`.

    Only the first thread modifies the agent, by replacing an immutable `ClusteringSequence`.
    """

    def __init__(
        self,
        config: Config,
        sink: ResultSink,
        monitor: Monitor | None = None,
        drift_tracker: DriftTracker | None = None,
    ) -> None:
        self._drift_tracker = drift_tracker
        self._config = config
        self._sink = sink
        self._monitor = monitor or Monitor()
        self._sequence = ClusteringSequence.restore(config, None)
        self.keyed_sequences = (
            KeyedSequences(config, cast(KeyedResultSink, sink), self._monitor) if config.key_by else None
        )

    def close(self) -> None:
        """Cancel the solves that have not started. Any thread may call it."""
        if self.keyed_sequences is not None:
            self.keyed_sequences.close()

    def run_sequence_job(self, job: TakeoverJob | PublishJob) -> None:
        """Run `job` and complete `job.done`, with `KafkaUnavailableError` if the job should be retried."""
        try:
            clustering = self._take_over() if isinstance(job, TakeoverJob) else self._publish_next(job)
        except KafkaUnavailableError as error:
            log.warning("Not publishing for now: %s", error)
            # The copy has no traceback, which would keep the failed producer alive.
            job.done.set_exception(KafkaUnavailableError(str(error)))
        else:
            job.done.set_result(clustering)

    def run_answer_job(self, job: AnswerJob) -> None:
        """Write an answer or a refusal for each query of `job`, and complete `job.done`."""
        self._sink.verify_source()
        timeout_seconds = max(SOLVER_TIMEOUT_SECONDS, *(query.timeout or 0 for query in job.queries))
        try:
            with time_limit(min(timeout_seconds, MAX_QUERY_SECONDS), job.cancelled):
                clustering = self.answer_query(job.queries[0].options, job.snapshot)
        except QUERY_ERRORS as error:
            for query in job.queries:
                self._sink.write_refusal(Refusal(query.request_id, str(error)))
        else:
            for query in job.queries:
                self._sink.write_answer(Answer.from_clustering(clustering, query.request_id))
        job.done.set_result(None)

    def answer_query(self, options: QueryOptions, snapshot: SketchSnapshot | KeyedSnapshot) -> Clustering:
        """Answer a query on `snapshot`, without advancing the sequence or its ids.

        Raises:
            ValueError: One of `QUERY_ERRORS`, if the query is invalid or has no answer.
        """
        key = resolve_key(options.key, self._config.key_by)
        if isinstance(snapshot, KeyedSnapshot):
            assert self.keyed_sequences is not None and key is not None
            sequence, coreset = self.keyed_sequences.get_sequence(key), snapshot.sketch.coreset(key)
            base = build_key_record(self._config, snapshot, key, coreset, sequence.number)
        else:
            sequence, coreset = self._sequence, snapshot.coreset
            base = build_base_record(self._config, snapshot, coreset, snapshot.count, sequence.number)
        if self.is_scheduled(options):
            record = sequence.preview_next(base, coreset)
        else:
            record = execute_query(options, base, coreset, sequence.seed, sequence.options)
        if key is not None and base.is_empty:
            warning = f"no live point has the key {key[:100]!r}; keys are case-sensitive"
            record = replace(record, warnings=[warning, *record.warnings])
        return add_window_warning(record, snapshot)

    def is_scheduled(self, options: QueryOptions) -> bool:
        """Return whether `options` equal those of the scheduled clusterings, once defaults are applied."""
        defaults = self._sequence.options
        effective_options = replace(apply_defaults(options, defaults), unconstrained=False, key=None)
        return effective_options == QueryOptions(**get_solver_arguments(defaults))

    def _take_over(self) -> Clustering | None:
        if self.keyed_sequences is not None:
            return self.keyed_sequences.take_over()
        latest = self._sink.acquire_leadership()
        self._sequence = ClusteringSequence.restore(self._config, latest)
        return latest

    def _publish_next(self, job: PublishJob) -> Clustering | None:
        self._sink.verify_source()
        if isinstance(snapshot := job.snapshot, KeyedSnapshot):
            assert self.keyed_sequences is not None
            return self.keyed_sequences.publish_changes(snapshot, job.timeout_seconds)
        coreset = snapshot.coreset
        base = build_base_record(self._config, snapshot, coreset, snapshot.count, self._sequence.number)
        record, next_state = self._sequence.solve_next(base, coreset)
        record = add_window_warning(record, snapshot)
        if self._drift_tracker is not None:
            self._drift_tracker.submit_coreset(coreset, record.points)
            record = replace(record, drift=self._drift_tracker.latest)
        self._sink.publish_clustering(record)
        self._sequence = next_state  # only after the commit
        self._monitor.record_clustering(record, coreset)
        return record
