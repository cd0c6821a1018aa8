"""Sketching of a file, with a stream's settings or with inferred ones, in one pass where possible.

Inference starts with provisional settings from the first batches. If the complete statistics lead to other
settings, the batches are sketched again, from a spool or by reading the file a second time.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamproc.batches import EventBatch, Operation
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.files.centers import add_point_files
from streamproc.files.configuration import build_config, build_settings_document
from streamproc.files.events import MissingValueCounts, build_event_batches, require_row_order
from streamproc.files.inference import InferredSettings, infer_settings
from streamproc.files.paths import can_reopen
from streamproc.files.provisional import ProvisionalSettings, SettingsChangedError
from streamproc.files.request import FileClusteringRequest, ProgressReporter
from streamproc.files.source import FileSource, RowBatch
from streamproc.files.spool import Spool
from streamproc.pipeline.events.operations import MISSING_POINT_REASON
from streamproc.protocol import QueryOptions, Rejected

if TYPE_CHECKING:
    from sketches.summaries.base import Summary
    from streamproc.checkpoint import CheckpointHeader

MAX_SPOOL_BYTES = 1 << 30  # a file that parses to more is parsed twice
SUMMARY_POINTS_PER_CLUSTER = 250  # a summary's size is this times max_k
MAX_PENDING_BATCHES = 2  # parsed, and not yet applied to the sketch


@dataclass(frozen=True)
class FileSketch:
    """The live points of a file.

    Attributes:
        query: The request's query, with the points of its `point_files`.
        used_columns: The columns that were read.
        sketch: A `Sketch`, a `KeyedSketch`, or with a `summary_method` a `Summary`.
        header: The row count and the cutoff of `sketch`, or None for a summary.
    """

    config: Config
    query: QueryOptions
    used_columns: list[str]
    sketch: Any
    header: CheckpointHeader | None
    missing_counts: MissingValueCounts


def sketch_file(request: FileClusteringRequest, reporter: ProgressReporter) -> FileSketch:
    """Sketch the rows of `request`. The result does not depend on whether the provisional settings were correct.

    Raises:
        UserError: If the file or the settings are invalid.
    """
    if request.config is None:
        return _sketch_with_inferred_settings(request, reporter)
    with reporter.open_input(request.path, request.read_options) as source:
        reporter.print_notes(source.notes)
        result = sketch_source(request, source, request.config)
    reporter.print_notes(result.missing_counts.format_notes())
    return result


def sketch_source(request: FileClusteringRequest, source: FileSource, config: Config) -> FileSketch:
    """Sketch the batches of `source` with the settings of `config`. Raises `UserError` at an invalid row."""
    return _sketch_batches(request, source, source.batches, config, load_query(request, config))


def load_query(request: FileClusteringRequest, config: Config) -> QueryOptions:
    """Return the query of `request`, with the points of its files in the coordinates of `config`."""
    points = config.points
    return add_point_files(
        request.query, request.point_files, points.columns, points.dim, points.metric, points.latitude_first
    )


def _sketch_with_inferred_settings(request: FileClusteringRequest, reporter: ProgressReporter) -> FileSketch:
    overrides, result = request.overrides, None
    with ExitStack() as stack:
        with reporter.open_input(request.path, request.read_options) as source:
            reporter.print_notes(source.notes)
            provisional = ProvisionalSettings(source, overrides)
            if source.schema.dim != 2 or overrides.metric:  # otherwise haversine may still be inferred
                _check_geographic_columns(request, overrides.metric or "euclidean", source.schema.columns)
            max_bytes = (
                math.inf if not can_reopen(request.path) else 0 if provisional.settings else MAX_SPOOL_BYTES
            )
            spool = stack.enter_context(closing(Spool(max_bytes)))
            batches = spool.record_batches(_reject_removals(provisional.batches, request.summary_method))
            if provisional.settings and not request.point_files:
                with suppress(SettingsChangedError):
                    verified = provisional.verify_batches(batches)
                    result = _sketch_provisionally(request, source, verified, provisional.settings)
            deque(batches, 0)  # completes the statistics
            if row_filter := provisional.statistics.row_filter:
                reporter.print_notes(row_filter.check_matches(source.name))
            settings = infer_settings(source, provisional.statistics, overrides)
            reporter.print_notes(settings.notes)
        if result is None:
            if spool.is_complete:
                batches = reporter.track_progress(spool.replay_batches(), len(spool), "Sketching")
            else:
                batches = stack.enter_context(reporter.open_input(request.path, request.read_options)).batches
            query = add_point_files(
                request.query, request.point_files, settings.columns, settings.dim, settings.metric
            )
            config = build_config(build_settings_document("file", settings, overrides, query))
            result = _sketch_batches(request, source, batches, config, query)
    skipped_count = result.missing_counts.skipped
    reporter.print_notes(result.missing_counts.format_notes())
    if skipped_count and not provisional.statistics.inserted_count:
        raise UserError(f"no row of {source.name} is complete; pass --fill median, or fewer --columns")
    if (
        skipped_count > (len(result.sketch) if request.summary_method else max(result.sketch.count, 0))
        and overrides.fill is None
        and not (overrides.window or overrides.where or overrides.delete_when)
    ):
        reporter.print_notes(
            ["That is most of the rows: --fill median keeps them, and --columns leaves a column out"]
        )
    return result


def _sketch_provisionally(
    request: FileClusteringRequest,
    source: FileSource,
    batches: Iterable[RowBatch],
    settings: InferredSettings,
) -> FileSketch:
    """Raise `SettingsChangedError` if `settings` reject a row, since the final settings may accept it."""
    read_errors: list[UserError] = []

    def generate_batches() -> Iterator[RowBatch]:
        try:
            yield from batches
        except UserError as error:  # an error in parsing does not depend on the settings
            read_errors.append(error)
            raise

    try:
        config = build_config(build_settings_document("file", settings, request.overrides, request.query))
        return _sketch_batches(request, source, generate_batches(), config, request.query)
    except UserError as error:
        if error in read_errors:
            raise
        raise SettingsChangedError from None


def _sketch_batches(
    request: FileClusteringRequest,
    source: FileSource,
    batches: Iterable[RowBatch],
    config: Config,
    query: QueryOptions,
) -> FileSketch:
    _check_geographic_columns(request, config.points.metric, config.points.columns)
    require_row_order(source, config)
    missing_counts = MissingValueCounts()
    event_batches = build_event_batches(source, batches, config, missing_counts, for_expiry=True)
    if request.summary_method:
        summary = _build_summary(request.summary_method, config, event_batches)
        return FileSketch(config, query, source.schema.used_columns, summary, None, missing_counts)
    # Loading the kernels is slow, so it is deferred until the file is known to be readable.
    from streamproc.pipeline.modes.embedded import open_embedded_shard

    def count_rejects(applied: Future[list[Rejected]]) -> None:
        for rejected in applied.result():
            if rejected.reason != MISSING_POINT_REASON:
                raise UserError(f"{source.name}: {rejected.reason}. Correct or remove the row")
            missing_counts.without_point += 1

    # A second thread applies the batches in order, while this one parses the next.
    pending: deque[Future[list[Rejected]]] = deque()
    with (
        closing(open_embedded_shard(config, None, None)) as shard,
        ThreadPoolExecutor(1, "streamproc-sketch") as executor,
    ):
        for events in event_batches:
            pending.append(executor.submit(shard.apply_rows, events))
            if len(pending) > MAX_PENDING_BATCHES:
                count_rejects(pending.popleft())
        while pending:
            count_rejects(pending.popleft())
        return FileSketch(
            config, query, source.schema.used_columns, shard.sketch, shard.create_header(), missing_counts
        )


def _build_summary(method: str, config: Config, batches: Iterable[EventBatch]) -> Summary:
    from sketches.summaries import SUMMARIES  # loads the kernels

    points = config.points
    options = {name: getattr(points, name) for name in ("max_k", "seed", "metric", "scale", "columns")}
    if method == "merge-reduce":
        options["objective"] = config.clustering.objective
    try:
        summary = SUMMARIES[method](points.dim, size=SUMMARY_POINTS_PER_CLUSTER * points.max_k, **options)
    except ValueError as error:
        raise UserError(f"--method {method}: {error}; lower --max-k") from None
    for events in batches:
        summary.insert(events.points, events.weights)
    return summary


def _reject_removals(batches: Iterable[RowBatch], summary_method: str | None) -> Iterator[RowBatch]:
    """Yield `batches`. With a `summary_method`, raise `UserError` at the first deletion or update."""
    for batch in batches:
        if (
            summary_method
            and (is_removal := batch.events.match_operation(Operation.DELETE, Operation.UPDATE)).any()
        ):
            reason = (
                f"{summary_method} is insert-only, so it cannot delete or update a point; leave --method out"
            )
            raise batch.create_error(int(is_removal.argmax()), reason)
        yield batch


def _check_geographic_columns(
    request: FileClusteringRequest, metric: str, columns: tuple[str, ...] | None
) -> None:
    if request.requires_geographic_columns:
        from streamproc.views.geojson import find_coordinate_columns

        find_coordinate_columns(metric, columns or ())
