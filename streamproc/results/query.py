"""Execution of a query on a coreset, for the queries topic, the live page and the command line."""

import copy
from typing import cast

from msgspec.structs import replace

from sketches import Clustering as SolverResult
from sketches import Coreset
from sketches.coresets.queries import resolve_column_indices
from sketches.errors import (
    CorruptDataError,
    InfeasibleConstraintsError,
    InvalidInputError,
    ProblemTooLargeError,
    SolverTimeoutError,
)
from sketches.ids import list_ids
from sketches.validation import normalize_group_name
from streamproc.config_tables import DEFAULT_K
from streamproc.errors import InvalidQueryError
from streamproc.protocol import (
    MAX_TYPICAL_TOTAL,
    Clustering,
    CurvePoint,
    IsolatedPoint,
    Objective,
    QueryOptions,
    SolverOptions,
    TypicalPoint,
)
from streamproc.results.records import build_record, convert_interval
from streamproc.solver_options import apply_defaults, get_constraints, get_solver_arguments, validate_options

# The exceptions that mean that a query has no answer. Any other exception is a defect.
QUERY_ERRORS = (
    CorruptDataError,
    InfeasibleConstraintsError,
    InvalidInputError,
    InvalidQueryError,
    ProblemTooLargeError,
    SolverTimeoutError,
)


def execute_query(
    options: QueryOptions,
    base: Clustering,
    coreset: Coreset,
    seed: int = 0,
    defaults: SolverOptions | None = None,
) -> Clustering:
    """Answer a query. The clusters of the answer are numbered from 0.

    Args:
        options: The query.
        base: A record of the whole of `coreset`. It supplies the fields that describe the stream.
        coreset: The coreset of the live points.
        seed: The solver's random seed.
        defaults: The values of omitted options. If None, they are the `k` and `objective` of `base`.

    Raises:
        ValueError: One of `QUERY_ERRORS`, if the query is invalid or has no answer.
    """
    base = _select_record_fields(base, options, coreset)
    coreset = select_coreset(coreset, base)
    if base.group is not None and base.weight is None:
        base = replace(base, points=round(coreset.weights.sum()))
    defaults = defaults or SolverOptions(k=base.k, objective=cast(Objective, base.objective))
    options = apply_defaults(options, defaults, base.positions)
    if options.k is None and not (options.opening_cost or options.centers):
        options = replace(options, k=DEFAULT_K)  # the query disabled a configured opening_cost
    if options.curve and options.opening_cost:
        raise InvalidQueryError("opening_cost chooses k itself, so it has no curve; omit one of the two")

    arguments = get_solver_arguments(options)
    if options.centers is None:
        has_groups = base.group_column is not None or coreset.groups is not None
        validate_options(options, coreset.points.shape[1], has_groups)
        result = coreset.cluster(**arguments, seed=seed)
        record = build_record(base, coreset, result, options)
    else:
        result = coreset.evaluate(options.centers, arguments["objective"])
        record = build_record(base, coreset, result, SolverOptions())
    if options.curve is not None:
        record = _add_cost_curve(
            record, coreset, options, range(options.curve[0], options.curve[1] + 1), seed
        )
    if options.isolated is not None:
        found = coreset.isolated(options.isolated)
        columns = found.points.tolist(), found.distances.tolist(), list_ids(found.ids, len(found.points))
        record = replace(record, isolated=list(map(IsolatedPoint, *columns, strict=True)))
    if options.typical is not None:
        record = _add_typical_points(record, coreset, result, options.typical)
    return replace(record, changes=[])


def select_coreset(coreset: Coreset, record: Clustering) -> Coreset:
    """Restrict a stream's coreset to the columns and the group that `record` describes."""
    if not record.positions and record.group is None:
        return coreset
    return coreset.select(record.positions or None, record.group)


def _add_typical_points(record: Clustering, coreset: Coreset, result: SolverResult, count: int) -> Clustering:
    typical, clusters = coreset.find_typical(result, count), []
    # A point without an id is listed by its coordinates, each of which counts as one more entry.
    ids_by_cluster = {key: list_ids(ids, len(distances)) for key, (_, distances, ids) in typical.items()}
    entry_count = sum(len(ids) + ids.count(None) * coreset.dim for ids in ids_by_cluster.values())
    if entry_count > MAX_TYPICAL_TOTAL:
        raise InvalidQueryError(
            f"typical = {count} lists {entry_count:,} ids and coordinates, and the limit is {MAX_TYPICAL_TOTAL:,}; "
            "ask for fewer. Points are listed by their coordinates if their ids are text and store_ids is not set"
        )
    for cluster in record.clusters:
        points, distances, _ = typical[cluster.id]
        rows = zip(ids_by_cluster[cluster.id], distances.tolist(), points, strict=True)
        entries = [
            TypicalPoint(id_, distance, point.tolist() if id_ is None else None)
            for id_, distance, point in rows
        ]
        clusters.append(replace(cluster, typical=entries))
    return replace(record, clusters=clusters)


def _add_cost_curve(
    record: Clustering, coreset: Coreset, options: QueryOptions, k_values: range, seed: int
) -> Clustering:
    arguments = get_solver_arguments(options)
    if get_constraints(options) or options.objective == "k-center":
        results = [
            coreset.cluster(**get_solver_arguments(replace(options, k=k)), seed=seed) for k in k_values
        ]
    else:
        results = coreset.cost_curve(k_values, arguments["objective"], seed=seed)
    curve = [
        CurvePoint(k, float(result.cost), convert_interval(result.cost_interval))
        for k, result in zip(k_values, results, strict=True)
    ]
    # The largest k is the first to exceed the sketch's max_k, so its warnings apply to the curve.
    return replace(record, curve=curve, warnings=list(dict.fromkeys(record.warnings + results[-1].warnings)))


def _select_record_fields(base: Clustering, options: QueryOptions, coreset: Coreset) -> Clustering:
    """Restrict the per-column fields of `base` to `options.columns`, and set its group."""
    base = replace(base, group=None if options.group is None else normalize_group_name(options.group))
    if options.columns is None:
        return base
    named_coreset = copy.copy(coreset)
    named_coreset.columns = tuple(base.columns) or None
    indices = resolve_column_indices(named_coreset, options.columns)
    per_column = {"columns": base.columns, "scale": base.scale, "fill": base.fill}
    selected = {name: [values[index] for index in indices] for name, values in per_column.items() if values}
    return replace(base, positions=indices, **selected)
