"""The commands `status`, `export` and `reshard`. Only the last two load numba, and only when they run."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec
from rich import box
from rich.table import Table

from streamproc.admin.status import StreamStatus, fetch_status
from streamproc.checkpoint import format_incomplete_window_warning
from streamproc.cli import options
from streamproc.cli.display import create_console, format_number
from streamproc.config import Config
from streamproc.errors import UserError
from streamproc.protocol import get_utc_now

timeout_option = click.option(
    "--timeout", type=click.FloatRange(0), default=120, help="Seconds to wait for open transactions."
)


@click.command("status")
@options.config_option
@click.option("--json", "as_json", is_flag=True, help="Print the status as a line of JSON.")
def print_status(config: Config, as_json: bool) -> None:
    """Show each shard's owner, lag, checkpoint age and rejects, and the last clustering."""
    status = fetch_status(config)
    if as_json:
        click.echo(msgspec.json.encode(status))
        return
    click.echo(
        f"Stream {status.stream}. Shards: {len(status.shards)}. Workers: {status.workers}. Mode: {status.mode}."
    )
    create_console().print(_build_shard_table(status))
    if latest := status.clustering:
        age = _format_age((get_utc_now() - latest.time).total_seconds())
        click.echo(
            f"Clustering {latest.sequence}, {age}: {latest.points:,} points, "
            f"{latest.objective} with k = {latest.k}, cost {format_number(latest.cost)}, {latest.rejected:,} rejected"
        )
    else:
        click.echo("No clustering has been published.")
    for problem in status.problems:
        click.echo(f"Problem: {problem}")


def _build_shard_table(status: StreamStatus) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("shard", "owner", "partitions", "lag", "checkpoint", "rejected"):
        table.add_column(heading, justify="left" if heading == "owner" else "right", overflow="fold")
    for shard in status.shards:
        age = shard.checkpoint_age_seconds
        table.add_row(
            str(shard.shard),
            shard.owner or "none",
            str(len(shard.partitions)),
            f"{shard.lag:,}",
            "none" if age is None else _format_age(age),
            f"{shard.rejected:,}",
        )
    return table


def _format_age(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


@click.command("export")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.config_option
@click.option("--checkpoints-only", is_flag=True, help="Leave out the events after the latest checkpoints.")
@click.option("--ids", "with_ids", is_flag=True, help="Add each point's id to a coreset.")
@timeout_option
def export_sketch(config: Config, file: Path, checkpoints_only: bool, with_ids: bool, timeout: float) -> None:
    """Write the sketch of every event written before this call. No worker has to run.

    A FILE that ends in .csv or .parquet gets the coreset: points and their weights.
    Any other gets the sketch itself, for `Sketch.load`.
    With key_by, each row of the coreset names its key, and the sketch is for `KeyedSketch.load`.
    """
    if not file.parent.is_dir():
        raise UserError(f"cannot write {file}: the directory {file.parent} does not exist")
    from streamproc.admin.export import build_merged_sketch, write_export

    merged = build_merged_sketch(config, catch_up=not checkpoints_only, timeout=timeout)
    description = write_export(merged.sketch, file, config.points.columns, config.key_by, with_ids=with_ids)
    point_count = max(merged.sketch.count, 0)
    click.echo(
        f"Wrote {description} to {file}: {point_count:,} points, {merged.rejected_count:,} records rejected."
    )
    click.echo(
        f"It covers {config.topics.events} below these offsets, by partition: {format_offsets(merged.offsets)}"
    )
    if merged.window_start_offsets:
        click.echo(f"The window starts at: {format_offsets(merged.window_start_offsets)}")
    if cutoffs := [_format_time(cutoff) for cutoff in merged.cutoffs]:
        click.echo(
            f"Records up to this cutoff have expired: {cutoffs[0]}"
            if len(cutoffs) == 1
            else f"The shards have different cutoffs, from {cutoffs[0]} to {cutoffs[-1]}."
        )
    if merged.incomplete_until:
        click.echo(f"Warning: {format_incomplete_window_warning(merged.incomplete_until)}", err=True)


def _format_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")


def format_offsets(offsets: Mapping[int, int]) -> str:
    """Return `offsets` in the form that --start accepts."""
    return ", ".join(f"{partition}: {offset}" for partition, offset in offsets.items()) or "none"


@click.command("reshard")
@click.argument("shards", type=click.IntRange(1, 1024))
@options.config_option
def change_shard_count(config: Config, shards: int) -> None:
    """Change the number of shards. In events mode, no event is read again.

    Stop the workers first. If this is interrupted, nothing is lost: run it again.
    """
    from streamproc.admin.reshard import reshard_stream

    result, traits = reshard_stream(config, shards), config.mode_traits
    if result is None:
        click.echo(f"{config.name} has shards = {shards} already; nothing was changed.")
    elif result.point_count is None:
        click.echo(f"{config.name} now has shards = {shards}. The workers will read the {traits.name} again.")
    else:
        click.echo(f"{config.name} now has shards = {shards}, holding {result.point_count:,} points.")
    if result is not None and result.partition_count < shards:
        remedy = (
            f"Adding some would move ids, so write the table to a new topic with {shards} or more"
            if traits.requires_ids
            else f"Raise that to {shards} or more"
        )
        click.echo(
            f"{config.topics.events} has only {result.partition_count} partitions. "
            f"{remedy}, or some shards will have nothing to read."
        )
    if config.shards != shards:
        click.echo(f"Set shards = {shards} in every worker's settings, then start the workers.")
