"""Terminal output: clusterings as text or JSON, notes, and progress bars."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, BinaryIO, cast

import click
import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from streamproc import protocol
from streamproc.column_names import format_names
from streamproc.protocol import Change, Cluster, Clustering, PointId

if TYPE_CHECKING:
    from streamproc.files.paths import InputPath
    from streamproc.files.source import FileSource, ReadOptions

MAX_PRINTED_COORDINATES = 8
MAX_PRINTED_GROUPS = 4
MAX_PRINTED_OUTLIERS = 10


def create_console(stderr: bool = False) -> Console:
    """Return a console without markup, so that a column's name is printed as it is written."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def create_progress_bar() -> Progress:
    """Return a progress bar that is drawn on standard error, if that is a terminal."""
    console = create_console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )


def track_progress[T](items: Iterable[T], count: int, description: str) -> Iterator[T]:
    """Yield the `count` `items` under a progress bar."""
    with create_progress_bar() as progress:
        yield from progress.track(items, count, description=description)


@contextmanager
def open_input(path: InputPath, options: ReadOptions) -> Iterator[FileSource]:
    """Open `path` as `open_path` does, under a progress bar."""
    from streamproc.files.paths import (
        open_path,  # loads Arrow, which `query`, `tail` and `status` do not need
    )

    with create_progress_bar() as progress:
        task = progress.add_task("Reading", total=None)

        def wrap_stream(stream: IO[bytes], name: str, size: int | None) -> IO[bytes]:
            progress.update(task, description=f"Reading {name}", total=size, completed=0)
            return progress.wrap_file(cast("BinaryIO", stream), task_id=task) if size else stream

        with open_path(path, options, None if progress.disable else wrap_stream) as source:
            yield source


def print_notes(notes: Iterable[str]) -> None:
    """Print each note on standard error."""
    for note in notes:
        click.echo(note, file=sys.stderr)  # an active progress bar redirects sys.stderr to print above itself


def format_number(value: float) -> str:
    """Return `value` with thousands separators and at least five significant digits."""
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.5g}"


def print_clustering(clustering: Clustering, as_json: bool) -> None:
    """Print `clustering` on standard output, as one line of JSON or as tables."""
    if as_json:
        click.echo(protocol.encode(clustering))
        return
    click.echo(format_summary(clustering))
    if clustering.constraints:
        click.echo(_format_constraints(clustering))
    if clustering.clusters:
        create_console().print(build_cluster_table(clustering))
    if any(cluster.typical for cluster in clustering.clusters):
        create_console().print("", _build_typical_table(clustering), sep="")
    if clustering.outliers:
        create_console().print("", _build_outlier_table(clustering), sep="")
    # In the first clustering of a sequence, every cluster is new.
    if clustering.changes and clustering.sequence > 1:
        click.echo(f"Changes: {'; '.join(map(_format_change, clustering.changes))}")
    if clustering.curve:
        create_console().print("", _build_curve_table(clustering), sep="")
    if clustering.isolated:
        create_console().print("", _build_isolated_table(clustering), sep="")
    if clustering.rejected:
        click.echo(f"Rejected records: {clustering.rejected:,}; see the topic {clustering.stream}.rejected")
    for warning in clustering.warnings:
        click.echo(f"Warning: {warning}", err=True)


def format_summary(clustering: Clustering) -> str:
    """Return one line with the key, point count, cutoff, objective, k, and the cost with its interval."""
    unit = " km" if clustering.metric == "haversine" else ""
    unit += "²" if unit and clustering.objective == "k-means" else ""
    accuracy = f"{_format_interval(clustering.cost_interval)}, from a coreset of {clustering.coreset_size:,}"
    measure = "radius" if clustering.objective == "k-center" else "cost"
    points = f"{clustering.points:,} point{'s' * (clustering.points != 1)}"
    if clustering.group is not None:
        count = "" if clustering.weight else f", {'' if clustering.exact else 'about '}{points}"
        points = f"Group {clustering.group!r}{count}"
    if clustering.key is not None:
        points = f"Key {clustering.key!r}: {points}"
    if clustering.cutoff is not None:
        points += f" after {clustering.cutoff.isoformat().replace('000+', '+').replace('+00:00', 'Z')}"
    return (
        f"{points}, {clustering.objective} with k = {clustering.k}: "
        f"{measure} {format_number(clustering.cost)}{unit} ({'exact' if clustering.exact else accuracy})"
    )


def build_cluster_table(clustering: Clustering) -> Table:
    """Return a table with each cluster's id, size, mean distance, group shares and centre."""
    size_heading = "weight" if clustering.weight else "size"
    table = create_table("cluster", size_heading, _append_distance_unit("mean distance", clustering))
    groups = clustering.group_names[:MAX_PRINTED_GROUPS]
    for name in groups:
        table.add_column(f"share of\n{name!r}", justify="right", no_wrap=True)
    id_cells = _add_id_column(
        table, "example id", [cluster.representative_id for cluster in clustering.clusters]
    )
    table.add_column(_append_column_names("centre", clustering), overflow="fold")
    for cluster, id_cell in zip(clustering.clusters, id_cells, strict=True):
        shares = [
            f"{share:.1%}" + (f" ± {100 * error:.1f}" if error else "")
            for _, share, error in zip(groups, cluster.shares, cluster.share_errors, strict=False)
        ]
        table.add_row(
            str(cluster.id),
            _format_size(cluster, is_weighted=bool(clustering.weight)),
            format_number(cluster.mean_distance),
            *shares,
            *id_cell,
            _format_point(cluster.center, clustering),
        )
    return table


def _format_size(cluster: Cluster, is_weighted: bool) -> str:
    size = format_number(cluster.size) if is_weighted else f"{cluster.size:,.0f}"
    if not cluster.size_interval:
        return size
    error = max(abs(bound - cluster.size) for bound in cluster.size_interval)
    if math.isinf(error):
        return f"{size} ({_format_interval(cluster.size_interval)})"
    return f"{size} ± {format_number(error)}" if error else size


def _format_constraints(clustering: Clustering) -> str:
    applied = msgspec.to_builtins(clustering.constraints)
    text = ", ".join(
        name if value is True else f"{name} {format_number(value)}" for name, value in applied.items()
    )
    if clustering.opening_cost:
        text += f"; opening the centres is {format_number(clustering.opening_cost)} of the cost"
    if clustering.outlier_weight:
        text += f"; {format_number(clustering.outlier_weight)} left out"
    if len(clustering.group_names) > MAX_PRINTED_GROUPS:
        text += f"; --json has the shares of all {len(clustering.group_names):,} groups"
    return f"Constraints: {text}"


def _build_outlier_table(clustering: Clustering) -> Table:
    table = create_table(_append_distance_unit("to a centre", clustering), "weight")
    outliers = clustering.outliers[:MAX_PRINTED_OUTLIERS]
    id_cells = _add_id_column(table, "id", [outlier.id for outlier in outliers])
    table.add_column(_append_column_names("outlier", clustering), overflow="fold")
    for outlier, id_cell in zip(outliers, id_cells, strict=True):
        point = _format_point(outlier.point, clustering)
        table.add_row(format_number(outlier.distance), format_number(outlier.weight), *id_cell, point)
    if (omitted_count := len(clustering.outliers) - MAX_PRINTED_OUTLIERS) > 0:
        table.add_row(*[""] * (len(table.columns) - 1), f"and {omitted_count:,} more in --json")
    return table


def _build_curve_table(clustering: Clustering) -> Table:
    table = create_table("k", "cost", "95% interval")
    for point in clustering.curve:
        interval = "exact" if clustering.exact else _format_interval(point.cost_interval)
        table.add_row(str(point.k), format_number(point.cost), interval)
    return table


def _build_isolated_table(clustering: Clustering) -> Table:
    table = create_table(_append_distance_unit("to its neighbour", clustering))
    id_cells = _add_id_column(table, "id", [isolated.id for isolated in clustering.isolated])
    table.add_column(_append_column_names("isolated point", clustering), overflow="fold")
    for isolated, id_cell in zip(clustering.isolated, id_cells, strict=True):
        table.add_row(format_number(isolated.distance), *id_cell, _format_point(isolated.point, clustering))
    return table


def _build_typical_table(clustering: Clustering) -> Table:
    table = create_table("cluster", _append_distance_unit("to its centre", clustering))
    table.add_column("typical point", overflow="fold")
    for cluster in clustering.clusters:
        for typical in cluster.typical:
            text = _format_point(typical.point, clustering) if typical.point else format_id(typical.id)
            table.add_row(str(cluster.id), format_number(typical.distance), text)
    return table


def _add_id_column(table: Table, heading: str, ids: Sequence[PointId]) -> list[list[str]]:
    """Add a column to `table` if any of `ids` is known, and return each row's cells for it: one, or none."""
    if all(id_ is None for id_ in ids):
        return [[]] * len(ids)
    table.add_column(heading, overflow="fold")
    return [[format_id(id_)] for id_ in ids]


def format_id(id_: PointId) -> str:
    """Escape an id with control characters, which a terminal would interpret."""
    text = "" if id_ is None else str(id_)
    return text if text.isprintable() else repr(text)


def create_table(*numeric_headings: str) -> Table:
    """Return an empty table whose first columns are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in numeric_headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _append_distance_unit(heading: str, clustering: Clustering) -> str:
    """Unscaled Euclidean distances are in the coordinates' own unit, which is unknown."""
    unit = {"haversine": "km", "cosine": "cosine"}.get(
        clustering.metric, "scaled units" if clustering.scale else ""
    )
    return f"{heading}\n({unit})" if unit else heading


def _append_column_names(heading: str, clustering: Clustering) -> str:
    names = format_names(clustering.columns, MAX_PRINTED_COORDINATES)
    return f"{heading} ({names})" if clustering.columns else heading


def _format_point(point: list[float], clustering: Clustering) -> str:
    is_truncated = len(point) > MAX_PRINTED_COORDINATES
    if is_truncated and not clustering.columns:  # the coordinates of an embedding have no individual meaning
        return ", ".join(f"{value:.3g}" for value in point[:3]) + ", ..."
    suffix = ", ... (all in --json)" if is_truncated else ""
    return ", ".join(f"{value:.7g}" for value in point[:MAX_PRINTED_COORDINATES]) + suffix


def _format_interval(interval: tuple[float, float | None]) -> str:
    lower, upper = interval
    if upper is None or math.isinf(upper):
        return f"at least {format_number(lower)}"
    return f"{format_number(lower)} to {format_number(upper)}"


def _format_change(change: Change) -> str:
    others = f" ({', '.join(map(str, change.others))})" if change.others else ""
    return f"{change.cluster} {change.type}{others}"
