"""Clustering of a file: its sketch is solved as a worker would solve it, but without the Faust app."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from streamproc.errors import InvalidQueryError, UserError
from streamproc.files.incremental import sketch_incrementally
from streamproc.files.request import FileClusteringRequest, ProgressReporter
from streamproc.files.sketching import FileSketch, sketch_file
from streamproc.protocol import Clustering, QueryOptions

if TYPE_CHECKING:
    from sketches import Coreset
    from streamproc.pipeline.queries.agent import QueryAgent
    from streamproc.snapshot import KeyedSnapshot, SketchSnapshot


class FileClustering(NamedTuple):
    """One clustering and its coreset, or with `key_by` a clustering for each key and no coreset."""

    clusterings: list[Clustering]
    coreset: Coreset | None


def cluster_file(request: FileClusteringRequest, reporter: ProgressReporter) -> FileClustering:
    """Answer `request`. Its sketch is saved first, so a query without an answer does not lose it.

    Raises:
        UserError: If the file, the settings or the query are invalid.
    """
    if request.state_path:
        file_sketch = sketch_incrementally(request, request.state_path, reporter)
    else:
        file_sketch = sketch_file(request, reporter)
    if request.sketch_path:
        _save_sketch(file_sketch, request.sketch_path)
    from streamproc.results import QUERY_ERRORS  # loads the solvers

    try:
        result = _query_summary(file_sketch) if request.summary_method else _query_sketch(file_sketch)
    except QUERY_ERRORS as error:
        raise InvalidQueryError(str(error)) from None
    if not result.clusterings:
        reporter.print_notes(["No key has a live point, so there is no clustering"])
    return result


def _save_sketch(file_sketch: FileSketch, path: Path) -> None:
    sketch = file_sketch.sketch.copy()
    sketch.columns = file_sketch.config.points.columns
    try:
        sketch.save(path.resolve())
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}; choose another --save-sketch") from None


def _query_summary(file_sketch: FileSketch) -> FileClustering:
    from streamproc.results import build_empty_record, execute_query

    config, coreset = file_sketch.config, file_sketch.sketch.coreset()
    base = build_empty_record(config, coreset, sequence=1, points=len(file_sketch.sketch))
    return FileClustering(
        [execute_query(file_sketch.query, base, coreset, config.points.seed, config.clustering)], coreset
    )


def _query_sketch(file_sketch: FileSketch) -> FileClustering:
    from streamproc.pipeline.modes.restore import RestoredShard
    from streamproc.pipeline.queries.agent import QueryAgent
    from streamproc.pipeline.sinks.callbacks import CallbackSink
    from streamproc.results import select_coreset
    from streamproc.snapshot import KeyedSnapshot, SketchSnapshot

    assert file_sketch.header is not None
    shards = [RestoredShard(file_sketch.header, file_sketch.sketch)]
    with closing(QueryAgent(file_sketch.config, CallbackSink())) as agent:
        if file_sketch.config.key_by:
            return FileClustering(_cluster_keys(agent, KeyedSnapshot(shards, ()), file_sketch.query), None)
        snapshot = SketchSnapshot(shards, ())
        clustering = _answer_query(agent, snapshot, file_sketch.query)
        return FileClustering([clustering], select_coreset(snapshot.coreset, clustering))


def _answer_query(agent: QueryAgent, snapshot: SketchSnapshot, query: QueryOptions) -> Clustering:
    from streamproc.pipeline.queries.agent import PublishJob

    if not agent.is_scheduled(query):
        return agent.answer_query(query, snapshot)
    agent.run_sequence_job(job := PublishJob(snapshot))
    clustering = job.done.result()
    assert clustering is not None
    if reason := clustering.infeasible or clustering.solver_error:
        raise InvalidQueryError(reason)
    return clustering


def _cluster_keys(agent: QueryAgent, snapshot: KeyedSnapshot, query: QueryOptions) -> list[Clustering]:
    """Return the clustering of each live key, in the order of the keys."""
    from sketches.keyed.solving import map_keys
    from streamproc.results import QUERY_ERRORS

    def answer_key(key: str) -> Clustering:
        try:
            return agent.answer_query(replace(query, key=key), snapshot)
        except QUERY_ERRORS as error:
            raise InvalidQueryError(f"key {key!r}: {error}") from None

    if not agent.is_scheduled(query):
        return [clustering for _, clustering in sorted(map_keys(answer_key, snapshot.keys))]
    # As in a worker, a key whose constraints cannot be met then states that in its record and stops no other key.
    assert agent.keyed_sequences is not None
    agent.keyed_sequences.publish_changes(snapshot)
    return list(agent.keyed_sequences.get_latest_clusterings().values())
