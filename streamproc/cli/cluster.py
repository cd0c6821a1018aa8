"""`streamproc cluster`: clusters a file without a broker."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import click

from streamproc import solver_options
from streamproc.cli import display, options
from streamproc.cli.output_files import create_output_option
from streamproc.cli.query_options import (
    OutputFlags,
    QueryFlags,
    output_flags,
    query_flags,
)
from streamproc.cli.record_options import record_flags, validate_file_window_options
from streamproc.config import MODE_TRAITS, Config, load_config
from streamproc.config_tables import ClusteringSettings
from streamproc.files.clustering import cluster_file
from streamproc.files.inference import SettingOverrides
from streamproc.files.listing import protect_inputs
from streamproc.files.request import FileClusteringRequest
from streamproc.files.source import ReadOptions

# A summary keeps no groups and no distant points, and stores float64 whatever the input.
_SKETCH_ONLY_OPTIONS = (
    *("group", "only_group", "fair", "outliers", "isolated"),
    *("min_size", "max_size", "opening_cost", "project", "dtype", "delta"),
    *("key_by", "delete_when", "window", "timestamp"),
    *("config", "save_sketch", "state", "store_ids", "compact"),
)


@click.command()
@options.paths_argument
@query_flags
@output_flags
@options.create_mode_option(*MODE_TRAITS)
@record_flags
@options.read_flags
@options.point_flags
@options.create_method_options(*options.SKETCH_METHODS, *options.SUMMARY_METHODS)
@click.option(
    "--config",
    metavar="FILE",
    callback=lambda _context, _option, path: path and load_config(path),
    help="Use the settings of this stream, instead of inferring them.",
)
@create_output_option("--save-sketch", "Also write the sketch, for `streamproc import` or the library.")
@create_output_option(
    "--state", "Keep a Delta table's sketch here, so that the next run reads only the new versions."
)
def cluster(paths: tuple[str, ...], **cli_options: object) -> None:
    """Cluster the points in FILE: CSV, TSV, JSON Lines, Parquet, .npy or .fvecs, gzipped or not.

    FILE may also be a directory of part files, a Delta table, a glob, or - for standard input. Several are read in
    order. The input is streamed, so it may be larger than memory. A column named op may say insert, delete or
    update. A column named id distinguishes equal points, and identifies the point that a deletion removes. The
    methods bico, shindler and merge-reduce take insertions only.
    """
    outputs = options.build_dataclass(OutputFlags, cli_options)
    result = cluster_file(_parse_request(paths, cli_options, outputs), display)
    for index, clustering in enumerate(result.clusterings):
        if index and not outputs.as_json:
            click.echo()
        outputs.write_outputs(clustering, lambda: result.coreset)


def _parse_request(
    paths: tuple[str, ...], cli_options: options.CliOptions, outputs: OutputFlags
) -> FileClusteringRequest:
    """Build the request, and reject conflicting options before the file is read."""
    flags = QueryFlags.from_cli_options(cli_options)
    read_options = options.build_dataclass(ReadOptions, cli_options)
    overrides = options.build_dataclass(SettingOverrides, cli_options)
    config = cast("Config | None", cli_options["config"])
    state_path, sketch_path = (cast("Path | None", cli_options[name]) for name in ("state", "save_sketch"))
    for option, path in (("--state", state_path), ("--save-sketch", sketch_path)):
        if path:
            protect_inputs(path, option, paths)
    if state_path and sketch_path and state_path.resolve() == sketch_path.resolve():
        raise click.UsageError("--state and --save-sketch have different formats; name two files")
    summary_method = overrides.method if overrides.method in options.SUMMARY_METHODS else None
    if summary_method:
        overrides = replace(overrides, method=None)
        unsupported = [f"--{name.replace('_', '-')}" for name in _SKETCH_ONLY_OPTIONS if cli_options[name]]
        if overrides.mode and MODE_TRAITS[overrides.mode].requires_ids:
            unsupported.append(f"--mode {overrides.mode}")
        if flags.query.objective == "k-center":
            unsupported.append("--objective k-center")
        if unsupported:
            raise click.UsageError(
                f"--method {summary_method} does not take {unsupported[0]}; leave one of them out"
            )
    if config:
        read_options = _apply_config(config, read_options, overrides)
    if read_options.key_by and (outputs.plot or outputs.geojson or outputs.save_centers):
        raise click.UsageError(
            "--plot, --geojson and --save-centers take one clustering; "
            f"replace --key-by with --where {read_options.key_by}=VALUE"
        )
    validate_file_window_options(overrides)
    if flags.query.group is not None and not read_options.group:
        raise click.UsageError("--only-group needs the column of groups; name it with --group")
    if not flags.point_files and not config:
        settings = ClusteringSettings(**solver_options.get_solver_arguments(flags.query))
        solver_options.validate_options(settings, grouped=bool(read_options.group))
    return FileClusteringRequest(
        paths,
        read_options,
        overrides,
        flags.query,
        flags.point_files,
        summary_method,
        outputs.geojson is not None,
        config,
        state_path,
        sketch_path,
    )


def _apply_config(config: Config, read_options: ReadOptions, overrides: SettingOverrides) -> ReadOptions:
    """Return the options for reading events of `config`. Raises `click.UsageError` if a flag overrides it."""
    defaults = vars(SettingOverrides()) | {"weight": None, "group": None}
    values = vars(read_options) | vars(overrides)
    if name := next((name for name, default in defaults.items() if values[name] != default), None):
        raise click.UsageError(f"--config decides --{name.replace('_', '-')}; leave one of them out")
    return ReadOptions.from_config(
        config, read_options.columns, read_options.id, read_options.decimal, read_options.header
    )
