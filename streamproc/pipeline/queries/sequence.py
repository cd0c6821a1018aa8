"""One sequence of scheduled clusterings: its numbering, its warm start and its fallback constraints."""

import dataclasses
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from sketches import Clustering as SolverResult
from sketches import Coreset
from sketches.clustering.identity import Previous
from sketches.errors import (
    InfeasibleConstraintsError,
    InvalidInputError,
    ProblemTooLargeError,
    SolverTimeoutError,
)
from streamproc.checkpoint import format_incomplete_window_warning
from streamproc.config import Config
from streamproc.config_tables import DEFAULT_K
from streamproc.protocol import Clustering, SolverOptions
from streamproc.results import build_empty_record, build_record, extract_previous, restore_previous
from streamproc.snapshot import Snapshot
from streamproc.solver_options import get_solver_arguments

log = logging.getLogger(__name__)

# After one of these, a solve with fewer constraints may succeed.
_RECOVERABLE_ERRORS = (
    InfeasibleConstraintsError,
    InvalidInputError,
    ProblemTooLargeError,
    SolverTimeoutError,
)


class _Solution(NamedTuple):
    coreset: Coreset
    result: SolverResult
    options: SolverOptions  # the configured options, or a relaxation of them
    error: ValueError | None  # why the configured options failed, if they did


@dataclass(frozen=True)
class ClusteringSequence:
    """The state of a sequence after its latest committed clustering.

    It is immutable, so queries can read it while the next clustering is solved, and a failed commit needs no
    rollback. It refers to no shard, snapshot or topic, so independent sequences can share one agent.
    """

    options: SolverOptions
    seed: int
    reuse_ids: bool
    number: int = 0  # the `sequence` field of the latest clustering
    previous: Previous | None = None
    solution: _Solution | None = None
    error_type: type[ValueError] | None = None  # why the latest clustering has fewer constraints

    @classmethod
    def restore(cls, config: Config, latest: Clustering | None) -> Self:
        """Continue from `latest`, the last published record, or start a new sequence if it is None."""
        options, points = SolverOptions(**get_solver_arguments(config.clustering)), config.points
        if latest is None:
            return cls(options, points.seed, config.clustering.reuse_ids)
        return cls(
            options,
            points.seed,
            config.clustering.reuse_ids,
            latest.sequence,
            restore_previous(latest, points.dim, points.metric),
        )

    def resume_counters(self, number: int, next_id: int, dim: int) -> Self:
        """Return a sequence without clusters that continues from `number`, and reuses no id below `next_id`."""
        previous = Previous(np.empty((0, dim)), np.empty(0, np.int64), np.empty(0), next_id, np.empty(0))
        return dataclasses.replace(self, number=number, previous=previous)

    def end_clusters(self, base: Clustering, coreset: Coreset) -> tuple[Clustering, Self]:
        """Like `solve_next`, for an empty `coreset`. Every cluster dies, including those of fixed centres."""
        unconstrained = dataclasses.replace(self, options=_list_relaxations(self.options)[-1])
        record, next_state = unconstrained.solve_next(base, coreset)
        return record, dataclasses.replace(next_state, options=self.options)

    def solve_next(self, base: Clustering, coreset: Coreset) -> tuple[Clustering, Self]:
        """Return the next record, and the state to adopt once that record is committed.

        If the configured constraints cannot be applied, they are relaxed and the record gives the reason, so
        that ids, labels and offsets keep advancing.

        Args:
            base: A record of `coreset` with no clusters.
            coreset: The coreset of the live points.
        """
        solution = self._get_cached_solution(coreset) or self._solve_with_fallback(coreset)
        record = build_record(
            replace(base, sequence=self.number + 1), coreset, solution.result, solution.options
        )
        if solution.error is not None:
            record = _add_fallback_reason(record, solution.error)
            if self.error_type is not type(solution.error):
                key_clause = "" if base.key is None else f" of the key {base.key!r}"
                log.warning("Clustering %d%s: %s", record.sequence, key_clause, record.warnings[0])
        previous = extract_previous(solution.result, weighted=base.weight is not None)
        error_type = None if solution.error is None else type(solution.error)
        return record, dataclasses.replace(
            self, number=record.sequence, previous=previous, solution=solution, error_type=error_type
        )

    def preview_next(self, base: Clustering, coreset: Coreset) -> Clustering:
        """Return `base` with the clusters that `solve_next` would give.

        Raises:
            ValueError: A type of `sketches.errors`, if the configured constraints cannot be applied.
        """
        solution = self._get_cached_solution(coreset) or _Solution(
            coreset, self._run_solver(coreset, self.options), self.options, None
        )
        if solution.error is not None:
            raise _copy_error(solution.error)
        return build_record(base, coreset, solution.result, self.options)

    def _get_cached_solution(self, coreset: Coreset) -> _Solution | None:
        """Return the latest solution if `coreset` is unchanged. A solve that timed out is repeated."""
        solution = self.solution
        if (
            solution is None
            or solution.coreset is not coreset
            or isinstance(solution.error, SolverTimeoutError)
        ):
            return None
        return solution._replace(result=dataclasses.replace(solution.result, changes=[]))

    def _solve_with_fallback(self, coreset: Coreset) -> _Solution:
        *attempts, last_attempt = _list_relaxations(self.options)
        first_error = None
        for options in attempts:
            try:
                return _Solution(coreset, self._run_solver(coreset, options), options, first_error)
            except _RECOVERABLE_ERRORS as error:
                first_error = first_error or _copy_error(error)
        return _Solution(coreset, self._run_solver(coreset, last_attempt), last_attempt, first_error)

    def _run_solver(self, coreset: Coreset, options: SolverOptions) -> SolverResult:
        return coreset.cluster(
            **get_solver_arguments(options), seed=self.seed, previous=self.previous, reuse_ids=self.reuse_ids
        )


def build_base_record(
    config: Config, snapshot: Snapshot, coreset: Coreset, count: int, number: int, key: str | None = None
) -> Clustering:
    """Build a record without clusters, with the sequence `number`, for a `coreset` of `count` net points."""
    unmatched_deletes = int(coreset.unmatched_deletes)
    return build_empty_record(
        config,
        coreset,
        key=key,
        sequence=number,
        # Each unmatched deletion lowered the signed count without removing a point.
        points=max(0, int(count) + unmatched_deletes),
        window=config.window_seconds or None,
        unmatched_deletes=unmatched_deletes,
        repeated_items=int(coreset.repeated_items),
        **get_position_fields(snapshot),
    )


def get_position_fields(snapshot: Snapshot) -> dict[str, Any]:
    """Return the fields of a record that state which part of the stream `snapshot` covers."""
    return {
        "offsets": snapshot.offsets,
        "tails": snapshot.window_starts,
        "cutoff": None if snapshot.cutoff is None else datetime.fromtimestamp(snapshot.cutoff, UTC),
        "rejected": snapshot.rejected_count,
    }


def add_window_warning(record: Clustering, snapshot: Snapshot) -> Clustering:
    """Return `record` with a warning if the window of `snapshot` lacks records that Kafka had deleted."""
    if not snapshot.incomplete_until:
        return record
    warning = format_incomplete_window_warning(snapshot.incomplete_until)
    return replace(record, warnings=[warning, *record.warnings])


def _list_relaxations(options: SolverOptions) -> list[SolverOptions]:
    """Return `options`, followed by distinct versions with fewer constraints. The last has none."""
    without_bounds = replace(options, min_size=None, max_size=None, fair=None)
    unconstrained = SolverOptions(
        k=options.k or DEFAULT_K, objective="k-means" if options.objective == "k-means" else "k-median"
    )
    return list(
        dict.fromkeys([options, without_bounds, replace(without_bounds, outliers=None), unconstrained])
    )


def _add_fallback_reason(record: Clustering, error: ValueError) -> Clustering:
    if isinstance(error, InfeasibleConstraintsError):
        warning = f"this clustering does not meet the configured constraints: {error}"
        return replace(record, infeasible=str(error), warnings=[warning, *record.warnings])
    warning = f"the solver failed, so this clustering was solved with fewer constraints: {error}"
    return replace(record, solver_error=str(error), warnings=[warning, *record.warnings])


def _copy_error(error: ValueError) -> ValueError:
    """Copy `error` without its traceback, which references the solver's arrays."""
    return type(error)(*error.args)
