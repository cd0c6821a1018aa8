"""`streamproc assign`: labels each row of a file with its cluster."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import click

from streamproc.cli import options
from streamproc.cli.display import open_input, print_notes
from streamproc.cli.output_files import open_output_file
from streamproc.cli.record_options import key_by_option, rule_flags
from streamproc.config import Config, load_config
from streamproc.errors import UserError
from streamproc.files.labels import (
    WRITERS,
    build_label_tables,
    count_problems,
    find_center_columns,
    has_size_bounds,
)
from streamproc.files.listing import protect_inputs
from streamproc.files.row_filter import RowFilter
from streamproc.files.source import FileSource, ReadOptions, RowBatch
from streamproc.protocol import Clustering
from streamproc.saved_clusterings import load_clusterings

_FORMATS_BY_SUFFIX = dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl") | dict.fromkeys(
    (".parquet", ".pq"), "parquet"
)


@dataclass(frozen=True)
class AssignFlags:
    """The options of `assign` that are not `ReadOptions`. `output` is None for standard output."""

    clustering_path: str | None
    config_path: str | None
    output: Path | None
    output_format: str | None


@click.command()
@options.paths_argument
@click.option(
    "--clustering",
    "clustering_path",
    type=click.Path(exists=True, dir_okay=False),
    help="A clustering saved with --json.  [default: the stream's latest]",
)
@click.option(
    "--config",
    "config_path",
    envvar="STREAMPROC_CONFIG",
    metavar="FILE",
    help="The stream's settings.  [default: streamproc.toml]",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    callback=lambda _context, _option, path: None if str(path) == "-" else path,
    help="The file for the labels.  [default: standard output]",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(list(WRITERS), case_sensitive=False),
    help="The format of the labels.  [default: from the output's suffix, or else csv]",
)
@options.create_columns_option("the clustering's, by name")
@options.create_id_option("the stream's, or id; without ids, rows are numbered")
@click.option(
    "--group", metavar="COLUMN", help="The groups, for a fair clustering.  [default: the clustering's]"
)
@key_by_option
@rule_flags
@options.decimal_option
@options.header_option
def assign(paths: tuple[str, ...], **cli_options: object) -> None:
    """Label each row of FILE with its cluster. It is read as `streamproc cluster` reads it.

    The output has a row for each of the file's, in order: its id or number, cluster, distance, and the problem if
    it cannot be labelled. If the clustering has size bounds, the labels satisfy them. If there is a clustering
    for each key, a row is labelled from that of its own key.
    """
    flags = options.build_dataclass(AssignFlags, cli_options)
    write_labels = WRITERS[_select_output_format(flags, paths)]
    records, config = _load_records(flags)
    keyed_records = {key: record for key, record in records.items() if key is not None and record.clusters}
    record = next(iter((keyed_records or records).values()))
    is_bounded = any(map(has_size_bounds, records.values()))
    read_options = options.build_dataclass(ReadOptions, cli_options)
    read_options = replace(
        read_options,
        configured_columns=[config.points.vector] if config and config.points.vector else record.columns,
        id=read_options.id or (config.records.id if config else None),
        weight=record.weight if is_bounded else None,
        group=read_options.group or (record.group_column if record.group_names else None),
        keeps_invalid_rows=True,
        key_by=read_options.key_by or record.key_column,
    )
    if (record.key is None) != (read_options.key_by is None):
        raise UserError(
            "the clustering has no keys; leave --key-by out, or save it with `streamproc cluster --key-by`"
            if record.key is None
            else "there is a clustering for each key; name the column of keys with --key-by"
        )
    problem_counts: Counter[str] = Counter()
    with open_input(paths, read_options) as source:
        print_notes(source.notes)
        if not source.schema.has_row_order and source.schema.id is None:
            raise UserError(
                f"the rows of {source.name} are in no fixed order, so a row number would not identify a label's "
                "row; name the column of ids with --id"
            )
        columns = find_center_columns(source, record, config is not None and config.points.latitude_first)
        source = _apply_rules(source, read_options)
        if read_options.key_by:
            from streamproc.files.keyed_labels import build_keyed_label_tables  # loads numba

            tables = build_keyed_label_tables(
                source, keyed_records, read_options.key_by, columns, print_notes
            )
        elif is_bounded:
            from streamproc.files.bounded_labels import build_bounded_label_tables  # loads SciPy

            tables = build_bounded_label_tables(source, record, columns, print_notes)
        else:
            tables = build_label_tables(source, record, columns)
        with _open_output(flags.output) as sink:
            write_labels(count_problems(tables, problem_counts), sink)
    if total := problem_counts.total():
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in problem_counts.most_common())
        print_notes([f"{total:,} row{'s have' if total > 1 else ' has'} no cluster: {reasons}"])


def _apply_rules(source: FileSource, read_options: ReadOptions) -> FileSource:
    """Return `source` with the rows that --where excludes and --delete-when deletes marked as such."""
    if not (read_options.where or read_options.delete_when):
        return source
    row_filter = RowFilter(source.schema.dim, read_options.where, read_options.delete_when)

    def generate_batches() -> Iterator[RowBatch]:
        for batch in source.batches:
            yield batch._replace(events=row_filter.mark_events(batch.events))
        row_filter.check_matches(source.name)

    return replace(source, batches=generate_batches())


def _select_output_format(flags: AssignFlags, paths: tuple[str, ...]) -> str:
    """Return a key of `WRITERS`. Raises `UserError` if the output would damage an input or a terminal."""
    output = flags.output
    output_format = flags.output_format or _FORMATS_BY_SUFFIX.get(
        output.suffix.lower() if output else "", "csv"
    )
    if output:
        protect_inputs(output, "--output", [*paths, *filter(None, [flags.clustering_path])])
    if output_format == "parquet" and output is None and sys.stdout.isatty():
        raise UserError("Parquet is not text; name a file with --output")
    return output_format


def _load_records(flags: AssignFlags) -> tuple[dict[str | None, Clustering], Config | None]:
    """Return the saved clusterings by key, or else the stream's latest ones with the stream's configuration."""
    if flags.clustering_path is not None:
        return load_clusterings(flags.clustering_path), None
    from streamproc.kafka.clusterings import fetch_latest_clustering, fetch_latest_clusterings

    try:
        config = load_config(flags.config_path)
    except UserError as error:
        raise UserError(f"{error}. To label from a saved clustering, pass --clustering FILE") from None
    if config.key_by:
        if not (records := fetch_latest_clusterings(config)):
            raise UserError(
                f"{config.topics.clusterings} has no clustering of a live key; insert points first"
            )
        print_notes([f"Labelling with the latest clusterings of {len(records):,} keys of {config.name}"])
        return dict(records.items()), config
    record = fetch_latest_clustering(config)
    print_notes([f"Labelling with clustering {record.sequence} of {record.stream}"])
    return {None: record}, config


@contextmanager
def _open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Open standard output, a pipe or device, or a regular file that is replaced only on success."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    try:
        with open_output_file(path) as sink:
            yield sink
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose another --output") from None
