"""`streamproc init`: writes the configuration file of a new stream."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich import filesize

from sketches.dynamic.settings import create_settings, estimate_memory_bytes
from sketches.limits import MAX_DIM
from streamproc import solver_options
from streamproc.cli import options
from streamproc.cli.display import open_input, print_notes
from streamproc.cli.output_files import open_output_file
from streamproc.cli.query_options import QueryFlags
from streamproc.cli.record_options import record_flags, validate_window_options
from streamproc.column_names import format_names
from streamproc.config import (
    DEFAULT_BROKER,
    DEFAULT_FILE,
    MODE_TRAITS,
    Config,
    apply_environment,
    make_config,
)
from streamproc.errors import UserError
from streamproc.files.config_file import format_config
from streamproc.files.configuration import SettingsDocument, build_config, build_settings_document
from streamproc.files.inference import (
    InferredSettings,
    SettingOverrides,
    collect_statistics,
    derive_settings_without_sample,
    infer_settings,
)
from streamproc.files.source import ReadOptions
from streamproc.pipeline.decoders.debezium_setup import build_setup_files, describe_setup

if TYPE_CHECKING:
    from streamproc.discovery.settings import DiscoveredTopic


@dataclass(frozen=True)
class InitFlags:
    """The options that only `init` has."""

    sample: tuple[str, ...]
    point_dim: int | None
    topic: str | None
    debezium_topic: str | None
    labels: bool
    broker: str | None
    registry_url: str | None
    protobuf_descriptor: str | None
    protobuf_message: str | None
    config_path: Path
    force: bool


@click.command()
@click.argument("name")
@click.option("--topic", help="An existing topic to read. It is sampled for its fields, format and keys.")
@click.option(
    "--sample",
    type=options.FILE,
    multiple=True,
    help="A file to take the coordinates and their units from. May be repeated.",
)
@click.option(
    "--dim", "point_dim", type=click.IntRange(1, MAX_DIM), help="Coordinates in a point, without a sample."
)
@options.solver_flags
@options.create_mode_option(*MODE_TRAITS)
@record_flags
@click.option(
    "--debezium",
    "debezium_topic",
    metavar="TOPIC",
    help="Follow a database table through this Debezium topic, and write the connector's settings.",
)
@click.option("--labels", is_flag=True, help="Write each event's cluster to the topic NAME.labels.")
@options.read_flags
@options.point_flags
@options.create_method_options(*options.SKETCH_METHODS)
@click.option(
    "--bootstrap-servers",
    "--broker",
    "broker",
    help=f"The Kafka brokers.  [default: STREAMPROC_KAFKA_BOOTSTRAP_SERVERS, or {DEFAULT_BROKER}]",
)
@click.option(
    "--schema-registry",
    "registry_url",
    metavar="URL",
    help="The topic's Schema Registry.  [default: STREAMPROC_SCHEMA_REGISTRY_URL]",
)
@click.option(
    "--protobuf-descriptor",
    type=options.POINT_FILE,
    help="The descriptor set of a Protobuf topic without a registry.",
)
@click.option("--protobuf-message", metavar="NAME", help="The full name of the message type in that file.")
@click.option(
    "--config", "config_path", type=Path, default=DEFAULT_FILE, metavar="FILE", help="The file to write."
)
@click.option("--force", is_flag=True, help="Overwrite existing files.")
def init(name: str, **cli_options: object) -> None:
    """Write the configuration of a stream called NAME."""
    flags = options.build_dataclass(InitFlags, cli_options)
    overrides = _apply_implied_mode(options.build_dataclass(SettingOverrides, cli_options), flags)
    read_options = options.build_dataclass(ReadOptions, cli_options)
    validate_window_options(overrides)
    _require_new_files([flags.config_path], flags.force)
    stream_settings = _build_stream_settings(name, flags)
    topic = _discover_topic(stream_settings, flags, read_options, overrides) if flags.topic else None
    if topic:
        inferred, has_ids, overrides = topic.inferred, topic.has_ids, topic.overrides
        stream_settings = _merge_settings(stream_settings, topic.settings)
    else:
        inferred, id_column, has_ids, overrides = _infer_from_sample(flags, read_options, overrides)
        stream_settings["records"]["id"] = id_column if id_column and id_column.lower() != "id" else "id"
    query = QueryFlags.from_cli_options(cli_options).load_query(
        inferred.columns, inferred.dim, inferred.metric
    )
    config = build_config(
        _merge_settings(build_settings_document(name, inferred, overrides, query), stream_settings)
    )
    if topic:
        print_notes(topic.verify_config(config))
    points = config.points
    solver_options.validate_record_size(config.clustering.k, points.dim)
    setup_files = build_setup_files(config, flags.config_path) if flags.debezium_topic else {}
    _write_files({flags.config_path: format_config(config, not topic)} | setup_files, flags.force)

    coordinates = format_names(points.columns) if points.columns else f"{points.dim:,} coordinates"
    click.echo(f"A point is {coordinates}, with {points.metric} distance")
    if config.mode_traits.requires_ids and not has_ids and not flags.debezium_topic:
        print_notes(["Table mode needs ids, and the sample has no column named id; --id names another"])
    if "@" in config.schema_registry.get("url", ""):
        print_notes(
            ["The registry's URL has credentials, so it is not written; set STREAMPROC_SCHEMA_REGISTRY_URL"]
        )
    click.echo(_describe_memory(config, has_ids))
    if setup_files:
        click.echo(describe_setup(setup_files))
    input_step = (
        "start the connector and "
        if flags.debezium_topic
        else ""
        if topic
        else "`streamproc produce FILE` and "
    )
    click.echo(f"Wrote {flags.config_path}. Next: `streamproc worker`, then {input_step}`streamproc query`.")


def _apply_implied_mode(overrides: SettingOverrides, flags: InitFlags) -> SettingOverrides:
    if flags.topic and (flags.sample or flags.debezium_topic):
        raise click.UsageError(
            "--topic samples the topic and detects its format; leave --sample and --debezium out"
        )
    mode = overrides.mode or ("table" if flags.debezium_topic else None)
    if flags.debezium_topic and mode and not MODE_TRAITS[mode].requires_ids:
        raise click.UsageError("--debezium follows a table; leave --mode out")
    return replace(overrides, mode=mode)


def _build_stream_settings(name: str, flags: InitFlags) -> SettingsDocument:
    """Return the settings that do not depend on data. Options take precedence over the environment."""
    environment: SettingsDocument = {}
    apply_environment(environment)
    settings = {
        "name": name,
        "events_topic": flags.topic or flags.debezium_topic,
        "labels": flags.labels,
        "kafka": {"bootstrap.servers": flags.broker} if flags.broker else {},
        "schema_registry": {"url": flags.registry_url} if flags.registry_url else {},
        "records": {
            "format": "debezium" if flags.debezium_topic else "events",
            "protobuf_descriptor": flags.protobuf_descriptor,
            "protobuf_message": flags.protobuf_message,
        },
    }
    return _merge_settings(
        {table: environment.get(table, {}) for table in ("kafka", "schema_registry")}, settings
    )


def _merge_settings(base: SettingsDocument, changes: SettingsDocument) -> SettingsDocument:
    return base | {
        name: base.get(name, {}) | value if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def _discover_topic(
    stream_settings: SettingsDocument,
    flags: InitFlags,
    read_options: ReadOptions,
    overrides: SettingOverrides,
) -> DiscoveredTopic:
    from streamproc.discovery.sampling import fetch_topic_sample  # loads librdkafka
    from streamproc.discovery.settings import infer_topic_settings

    # Sampling uses only the connection and format settings, so `dim` is a placeholder.
    config = make_config(stream_settings | {"mode": "table", "points": {"dim": 1}}, "the options")
    topic = infer_topic_settings(fetch_topic_sample(config), config, read_options, overrides, flags.point_dim)
    print_notes(topic.notes)
    return topic


def _infer_from_sample(
    flags: InitFlags, read_options: ReadOptions, overrides: SettingOverrides
) -> tuple[InferredSettings, str | None, bool, SettingOverrides]:
    """Return the settings, the id column, whether events have ids, and `overrides` with the file's spellings."""
    if not flags.sample:
        settings = derive_settings_without_sample(flags.point_dim, read_options, overrides)
        return settings, read_options.id, True, overrides
    with open_input(flags.sample, read_options) as source:
        if flags.point_dim not in (None, source.schema.dim):
            raise UserError(
                f"--dim is {flags.point_dim}, but {source.name} has {source.schema.dim} coordinates; leave --dim out"
            )
        print_notes(source.notes)
        statistics = collect_statistics(source, overrides)
        if statistics.row_filter:
            print_notes(statistics.row_filter.check_matches(source.name))
        inferred = infer_settings(source, statistics, overrides)
        print_notes(inferred.notes)
    return (
        inferred,
        source.schema.id,
        statistics.has_ids,
        overrides.rename_fields(source.schema.extra_columns),
    )


def _require_new_files(paths: list[Path], force: bool) -> None:
    for path in paths:
        if path.exists() and not force:
            raise UserError(f"{path} exists; edit it, or pass --force to overwrite it")


def _write_files(texts: dict[Path, str], force: bool) -> None:
    """Write each text to its path. Unless `force` is set, write nothing if any path exists."""
    _require_new_files(list(texts), force)
    for path, text in texts.items():
        try:
            with open_output_file(path) as file:
                file.write(text.encode())
        except OSError as error:
            raise UserError(f"{path} cannot be written: {error.strerror}") from None


def _describe_memory(config: Config, has_ids: bool) -> str:
    if config.key_by:
        return "Each key keeps its points exactly until it is large, so memory grows with the live points"
    settings, traits = create_settings(**config.get_sketch_options()), config.mode_traits
    if settings.method != "strata":
        return (
            f"The memory of method {settings.method} depends on the data, and is several times the default's"
        )
    million, billion = (
        filesize.decimal(estimate_memory_bytes(settings, count, has_ids or traits.requires_ids))
        for count in (10**6, 10**9)
    )
    remark = "; the index of ids is on disk" if traits.requires_ids else ""
    remark += "; the window's points need additional memory" if traits.has_expiry else ""
    return (
        f"Memory to expect for a shard's sketch, in {settings.dtype}: {million} at a million points, "
        f"{billion} at a billion{remark}. A worker peaks at about 400 MB plus ten times its sketches"
    )
