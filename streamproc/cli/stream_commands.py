"""The commands `worker`, `produce`, `query`, `tail` and `schema`.

Each command imports its own dependencies, so that none waits for the libraries of another.
"""

import json
import logging
import threading
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from streamproc import schemas
from streamproc.cli import options, query_options
from streamproc.cli.display import create_progress_bar, open_input, print_clustering, print_notes
from streamproc.column_names import ColumnIndex
from streamproc.config import Config, load_config
from streamproc.config_tables import PointSettings
from streamproc.errors import UserError
from streamproc.protocol import Clustering, QueryOptions, resolve_key

if TYPE_CHECKING:
    from sketches import Coreset
    from streamproc.monitoring.monitor import Monitor

log = logging.getLogger(__name__)


@click.command("worker")
@options.config_option
@click.option("--verbose", "-v", is_flag=True, help="Also log each checkpoint.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: as configured, or text]")
def start_worker(config: Config, verbose: bool, log_format: str | None) -> None:
    """Keep the stream's sketch and publish its clusterings.

    Creates missing topics, then runs until it is stopped. Ctrl-C or SIGTERM writes a checkpoint first;
    a second one stops it at once. Serves a live page, /healthz, /readyz and /metrics.
    """
    from streamproc.monitoring.logs import configure_logging
    from streamproc.supervisor import supervise_worker

    level = "debug" if verbose else config.log.level
    settings = replace(config.log, format=log_format or config.log.format, level=level)
    configure_logging(settings, config.name)
    try:
        supervise_worker(config, _run_worker)
    except Exception as error:
        if settings.format == "text":
            raise
        log.error("%s", error, exc_info=not isinstance(error, UserError))
        raise SystemExit(1) from None


def _run_worker(config: Config, stop: threading.Event, monitor: Monitor) -> None:
    # Imported on the worker's thread, so that the probes respond while Faust and numba load.
    from streamproc.worker import run_worker

    run_worker(config, stop, monitor)


@click.command("produce")
@options.paths_argument
@options.config_option
@options.create_columns_option("as configured")
@options.create_id_option("as configured")
@options.decimal_option
@options.header_option
def produce_file(
    paths: tuple[str, ...],
    config: Config,
    columns: tuple[str, ...] | None,
    id: str | None,
    decimal: str | None,
    header: bool | None,
) -> None:
    """Send the rows of FILE to the stream. It is read as `streamproc cluster` reads it.

    The whole input is validated first, so a file with an invalid row sends nothing.
    """
    from streamproc.client import Client
    from streamproc.client.writer import require_writable
    from streamproc.files.events import MissingValueCounts, build_event_batches
    from streamproc.files.source import ReadOptions, RowBatch, SourceLocation
    from streamproc.files.spool import Spool

    require_writable(config)
    missing_counts = MissingValueCounts()
    # Events are spooled until the last row is validated, since a partly sent file cannot be undone or resent.
    with Client(config) as client, closing(Spool()) as spool:
        client.create_missing_topics()
        with open_input(paths, ReadOptions.from_config(config, columns, id, decimal, header)) as source:
            print_notes(source.notes)
            batches = (
                RowBatch(SourceLocation(source.name), range(len(events)), events)
                for events in build_event_batches(source, source.batches, config, missing_counts)
            )
            event_count = sum(len(batch.events) for batch in spool.record_batches(batches))
        print_notes(missing_counts.format_notes())
        with create_progress_bar() as progress:
            task = progress.add_task("Sending", total=event_count)
            try:
                client.write_events(
                    (batch.events for batch in spool.replay_batches()),
                    lambda row_count: progress.advance(task, row_count),
                )
            except KeyboardInterrupt as interrupt:
                raise UserError(str(interrupt) or "interrupted") from None
    click.echo(f"Sent {event_count:,} events to {config.topics.events}")


@click.command("query")
@options.config_option
@query_options.query_flags
@click.option("--key", help="The key whose points to cluster, in a stream with key_by.")
@click.option(
    "--at", metavar="TIME", help="Print the past clustering of this ISO 8601 time. Needs no worker."
)
@click.option("--unconstrained", is_flag=True, help="Inherit none of the configured constraints.")
@options.create_columns_option("all of the stream's")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=120, help="Seconds to wait.")
@query_options.output_flags
def query_stream(
    config: Config,
    key: str | None,
    at: str | None,
    timeout: float,
    columns: tuple[str, ...] | None,
    **cli_options: Any,
) -> None:
    """Ask the worker for a clustering that covers every event written before this call.

    The configured constraints apply, unless an option replaces them.
    """
    from streamproc.client import Client

    points = config.points
    selected_indices = _resolve_columns(points, columns) if columns else []
    flags = query_options.QueryFlags.from_cli_options(cli_options, selected_indices or None)
    outputs = options.build_dataclass(query_options.OutputFlags, cli_options)
    indices = selected_indices or range(points.dim)
    names = points.columns and [points.columns[index] for index in indices]
    query = flags.load_query(names, len(indices), points.metric, points.latitude_first)
    outputs.check_geojson_columns(points.metric, names)
    if at is not None:
        if query != QueryOptions():
            raise click.UsageError(
                "--at prints a stored clustering, so it takes no option that changes the result"
            )
        return outputs.write_outputs(_read_past_clustering(config, key, at), lambda: None)
    with Client(config) as client:
        clustering = client.send_query(replace(query, key=key), timeout)
    outputs.write_outputs(clustering, lambda: _load_coreset(config, clustering, timeout))


def _read_past_clustering(config: Config, key: str | None, at_text: str) -> Clustering:
    from streamproc.client import CONNECT_TIMEOUT_SECONDS, history
    from streamproc.client.connection import ConnectionPool

    at, key = history.parse_time(at_text), resolve_key(key, config.key_by)
    with closing(ConnectionPool(config, CONNECT_TIMEOUT_SECONDS)) as pool:
        clustering, following = history.read_adjacent_clusterings(pool, key, at)
    if clustering is None:
        raise UserError(history.describe_missing_history(at, following))
    click.echo(f"Clustering {clustering.sequence}, {clustering.time:%Y-%m-%d %H:%M:%S %Z}", err=True)
    return clustering


def _load_coreset(config: Config, clustering: Clustering, timeout: float) -> Coreset | None:
    """Read the points for a plot as `export` does, since an answer does not include them."""
    from streamproc.admin.export import build_merged_sketch
    from streamproc.results import select_coreset

    try:
        sketch: Any = build_merged_sketch(config, timeout=timeout).sketch
        coreset = sketch.coreset() if clustering.key is None else sketch.coreset(clustering.key)
        return select_coreset(coreset, clustering)
    except ValueError as error:
        click.echo(f"The plot shows only the centres: {error}", err=True)
        return None


def _resolve_columns(points: PointSettings, references: tuple[str, ...]) -> list[int]:
    """Resolve column names, or numbers that count from 1, to indices. Unnamed coordinates have only numbers."""
    names = points.columns or [str(number) for number in range(1, points.dim + 1)]
    return ColumnIndex(names, "the stream").resolve_columns(references)


@click.command("tail")
@options.config_option
@click.option("--from-start", is_flag=True, help="Begin with the oldest clustering that Kafka retains.")
@click.option("--key", help="Print only this key's clusterings.")
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many.")
@options.json_option
def tail_clusterings(
    config: Config, from_start: bool, key: str | None, count: int | None, as_json: bool
) -> None:
    """Print the latest clustering (with key_by, that of every key), then each new one until interrupted."""
    from streamproc.client import Client

    with suppress(KeyboardInterrupt), closing(Client(config).subscribe(from_start, key=key)) as clusterings:
        for clustering in islice(clusterings, count):
            if not as_json:
                click.echo(f"\nClustering {clustering.sequence}, {clustering.time:%Y-%m-%d %H:%M:%S %Z}")
            print_clustering(clustering, as_json)


@click.command("schema")
@click.argument("record", type=click.Choice([*schemas.NAMES, "openapi"], case_sensitive=False))
@click.option("--config", "-c", help="Fit the event's schema to this stream's configuration file.")
def print_schema(record: str, config: str | None) -> None:
    """Print the JSON Schema of a kind of record, or the OpenAPI description of a worker's HTTP API."""
    if record == "openapi":
        from streamproc.web.openapi import build_openapi_document

        return click.echo(json.dumps(build_openapi_document(), indent=2))
    click.echo(json.dumps(schemas.schema(record, load_config(config) if config else None), indent=2))
