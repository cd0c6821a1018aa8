"""The commands `import`, `backup` and `restore`. They load numba only when they run."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamproc.cli import options
from streamproc.cli.admin_commands import format_offsets, timeout_option
from streamproc.cli.display import open_input, print_notes
from streamproc.config import Config
from streamproc.errors import UserError

if TYPE_CHECKING:
    from streamproc.admin.start_offsets import StartPosition
    from streamproc.batches import EventBatch


def _parse_start(_context: click.Context, _option: click.Parameter, text: str | None) -> StartPosition | None:
    from streamproc.admin.start_offsets import parse_start_position

    try:
        return None if text is None else parse_start_position(text)
    except UserError as error:
        raise click.BadParameter(str(error)) from None


_start_option = click.option(
    "--start",
    metavar="POSITION",
    callback=_parse_start,
    help="The first event that the file does not cover: earliest, latest, a time, or offsets such as 0:120,1:98.",
)
_replace_option = click.option(
    "--replace", is_flag=True, help="Discard the state that the stream already has."
)


@click.command("import")
@options.paths_argument
@options.config_option
@_start_option
@_replace_option
@click.option(
    "--partitioner",
    type=click.Choice(["murmur2", "crc32"]),
    help="The producers' partitioner, for a table with several shards: Java's or librdkafka's.  "
    "[default: as in the topic's records, or murmur2]",
)
@options.create_columns_option("as configured")
@options.create_id_option("as configured")
@options.decimal_option
@options.header_option
def import_files(
    paths: tuple[str, ...],
    config: Config,
    start: StartPosition | None,
    replace: bool,
    partitioner: str | None,
    columns: tuple[str, ...] | None,
    id: str | None,
    decimal: str | None,
    header: bool | None,
) -> None:
    """Start the stream from FILE: a saved sketch, or rows as `streamproc produce` reads them.

    A table needs rows. Nothing is written to the events topic, and the workers continue at --start, which may be
    left out if the topic is new. Stop the workers first. If this is interrupted, run it again.
    """
    from streamproc.admin.importing import import_state, load_sketch_file, require_importable
    from streamproc.files.events import MissingValueCounts, build_event_batches
    from streamproc.files.source import ReadOptions

    def read_events() -> Iterator[EventBatch]:
        missing_counts = MissingValueCounts()
        with open_input(paths, ReadOptions.from_config(config, columns, id, decimal, header)) as source:
            print_notes(source.notes)
            yield from build_event_batches(source, source.batches, config, missing_counts)
        print_notes(missing_counts.format_notes())

    require_importable(config)
    if (sketch := load_sketch_file(config, Path(paths[0]))) is not None and len(paths) > 1:
        raise UserError(f"{paths[0]} is a sketch, which is imported alone; add sketches in Python, with `+`")
    source = read_events() if sketch is None else sketch
    result = import_state(config, source, start, overwrites=replace, hash_name=partitioner)
    click.echo(f"Imported {result.point_count:,} points into {config.name}.")
    if result.late_record_count:
        click.echo(
            f"{result.late_record_count:,} later records are older than --start, and will not count again."
        )
    if result.hash_name:
        click.echo(f"Producers must key each record by its id, and use the {result.hash_name} partitioner.")
    _print_start_offsets(config, result.offsets)


def _print_start_offsets(config: Config, offsets: dict[int, int]) -> None:
    click.echo(
        f"Start the workers. They read {config.topics.events} from these offsets, by partition: "
        f"{format_offsets(offsets)}"
    )


def _describe_contents(config: Config, count: int) -> str:
    return f"{count:,} {'records of the window' if config.mode_traits.has_expiry else 'points'}"


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.config_option
@timeout_option
def back_up_stream(config: Config, file: Path, timeout: float) -> None:
    """Write the stream's state to FILE, for `streamproc restore`. Workers may run, but none has to.

    It covers every event written before this call, and holds the sequence and the cluster ids.
    """
    from streamproc.admin.backup import create_backup

    manifest = create_backup(config, file, timeout)
    click.echo(f"Wrote a backup of {config.name} to {file}: {_describe_contents(config, manifest.count)}.")
    click.echo(
        f"It covers {config.topics.events} below these offsets, by partition: {format_offsets(manifest.offsets)}"
    )


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.config_option
@_start_option
@_replace_option
def restore_stream(config: Config, file: Path, start: StartPosition | None, replace: bool) -> None:
    """Continue the stream from the backup FILE, on the same Kafka cluster or on another.

    --start is needed only if the events topic has records, and is neither the original nor a mirror of it.
    Stop the workers first. If this is interrupted, run it again.
    """
    from streamproc.admin.restore import restore_backup

    result = restore_backup(config, file, start, overwrites=replace)
    click.echo(f"Restored {config.name} from {file}: {_describe_contents(config, result.manifest.count)}.")
    if result.skipped_offset_count:
        click.echo(
            f"Warning: the events at {result.skipped_offset_count:,} offsets after the backup are omitted.",
            err=True,
        )
    if result.offsets is not None:
        _print_start_offsets(config, result.offsets)
    else:
        action = "were written to" if result.written_record_count else "are already in"
        click.echo(f"Start the workers. The window's records {action} {config.topics.events}.")
