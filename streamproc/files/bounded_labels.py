"""Labels for an entire file that satisfy a clustering's size bounds.

The clustering's labelling rule was fitted to a sample, so on all rows it misses a bound by a few percent.
`rebalance_labels` then moves the rows that cost least to move.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketches.constraints.rebalancing import NO_CLUSTER, compute_assignment_costs, rebalance_labels
from sketches.errors import InfeasibleConstraintsError
from streamproc.files.labels import build_label_tables, fill_missing_values
from streamproc.files.source import FileSource, RowBatch
from streamproc.files.spool import Spool
from streamproc.protocol import Applied, Clustering
from streamproc.results import result_of

_DISTANCES_PER_BLOCK = 500_000


def build_bounded_label_tables(
    source: FileSource,
    record: Clustering,
    columns: list[int] | slice,
    report_notes: Callable[[list[str]], None],
) -> Iterator[pa.Table]:
    """Yield the tables of `build_label_tables`, corrected for size bounds, after reading all of `source`.

    If the bounds cannot be satisfied, the labels stay unchanged and `report_notes` receives the reason.
    """
    clustering, bounds = result_of(record), record.constraints or Applied()
    cluster_ids = pa.array([cluster.id for cluster in record.clusters], pa.int64())
    with closing(Spool()) as spool:

        def label_batches(batches: Iterator[RowBatch]) -> Iterator[pa.Table]:
            return build_label_tables(replace(source, batches=batches), record, columns)

        def iterate_distances(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
            """Yield blocks of the distances of the ascending `rows` to all centres, with their group indices."""
            step = max(1, _DISTANCES_PER_BLOCK // len(cluster_ids))
            for X, groups in _select_rows(spool.replay_batches(), rows, step):
                distances = clustering.transform(fill_missing_values(X[:, columns], source, record))
                yield distances, _find_group_indices(groups, record.group_names)

        tables = label_batches(spool.record_batches(source.batches))
        label_parts = [
            pc.index_in(table["cluster"], cluster_ids).fill_null(NO_CLUSTER).to_numpy() for table in tables
        ]
        labels = np.concatenate([np.empty(0, np.int32), *label_parts])
        moved_rows = new_labels = np.empty(0, np.int64)
        if (weights := _collect_weights(spool.replay_batches())) is None:
            report_notes(
                ["The file deletes or updates points, so its rows are labelled without regard to the sizes"]
            )
        else:
            # Labels for only some of the points cannot fill every cluster.
            is_partial = np.count_nonzero(labels != NO_CLUSTER) < record.points
            try:
                moved_rows, new_labels = rebalance_labels(
                    labels,
                    weights,
                    cluster_count=len(cluster_ids),
                    min_size=0.0 if is_partial else bounds.min_size or 0.0,
                    max_size=bounds.max_size or math.inf,
                    iterate_costs=lambda rows: (
                        compute_assignment_costs(clustering, *block) for block in iterate_distances(rows)
                    ),
                )
            except InfeasibleConstraintsError as error:
                report_notes([str(error)])
        if len(moved_rows):
            report_notes([f"Moved {len(moved_rows):,} rows across a border, so that the sizes hold"])
        blocks = (distances for distances, _ in iterate_distances(moved_rows))
        new_distances = np.concatenate([np.empty((0, len(cluster_ids))), *blocks])[
            range(len(moved_rows)), new_labels
        ]
        replacements = {"cluster": cluster_ids.take(new_labels), "distance": pa.array(new_distances)}
        yield from _replace_rows(label_batches(spool.replay_batches()), moved_rows, replacements)


def _collect_weights(batches: Iterable[RowBatch]) -> np.ndarray | None:
    """Return each row's weight, or None if the file removes points, so that its rows are not all live at once."""
    parts = [np.empty(0)]
    for batch in batches:
        if batch.events.operations is not None:
            return None
        parts.append(np.ones(len(batch.events)) if batch.events.weights is None else batch.events.weights)
    return np.nan_to_num(np.concatenate(parts), posinf=0).clip(0)


def _select_rows(
    batches: Iterable[RowBatch], rows: np.ndarray, step: int
) -> Iterator[tuple[np.ndarray, pa.Array | None]]:
    """Yield the points and groups at the ascending indices `rows`, at most `step` at a time."""
    offset = 0
    for batch in batches:
        first, last = np.searchsorted(rows, (offset, offset + len(batch.events)))
        for start in range(first, last, step):
            events = batch.events.take(rows[start : min(start + step, last)] - offset)
            yield events.points, events.groups
        offset += len(batch.events)


def _find_group_indices(groups: pa.Array | None, group_names: list[str]) -> np.ndarray | None:
    if groups is None or not group_names:
        return None
    return pc.index_in(groups.cast(pa.string()).fill_null(""), pa.array(group_names)).fill_null(-1).to_numpy()


def _replace_rows(
    tables: Iterable[pa.Table], rows: np.ndarray, replacements: dict[str, pa.Array]
) -> Iterator[pa.Table]:
    """Yield `tables` with the values of `replacements`, by column name, at the ascending indices `rows`."""
    offset = 0
    for table in tables:
        first, last = np.searchsorted(rows, (offset, offset + len(table)))
        is_replaced = np.zeros(len(table), bool)
        is_replaced[rows[first:last] - offset] = True
        offset += len(table)
        for name, values in replacements.items():
            column = pc.replace_with_mask(table[name], pa.array(is_replaced), values[first:last])
            table = table.set_column(table.column_names.index(name), name, column)
        yield table
