"""`streamproc drift`: compares a file or a stream with a saved clustering."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource
from msgspec import structs

from streamproc import protocol
from streamproc.cli import display, options
from streamproc.cli.record_options import record_flags, validate_file_window_options
from streamproc.config import MODE_TRAITS, load_config
from streamproc.drift_records import Drift, NewCluster
from streamproc.errors import UserError
from streamproc.protocol import Clustering, QueryOptions
from streamproc.saved_clusterings import load_clusterings

THRESHOLD_EXIT_CODE = 3  # 1 is an error, and 2 is invalid usage
MAX_PRINTED_ROWS = 10

type Baselines = dict[str | None, Clustering]


def _parse_gain(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        gain = float(text.removesuffix("%"))
    except ValueError:
        gain = math.nan
    if not 0 <= gain < (math.inf if text.endswith("%") else 1):
        raise click.BadParameter(
            f"write a percentage such as 2%, or a share below 1 such as 0.02, not {text!r}"
        )
    return gain / 100 if text.endswith("%") else gain


@click.command("drift")
@click.argument("paths", metavar="[FILE]...", nargs=-1, type=options.FILE)
@click.option(
    "--baseline",
    type=options.POINT_FILE,
    help="A clustering from --json or from Clustering.save.  [default for a stream: as configured]",
)
@click.option(
    "--max-gain",
    metavar="PERCENT",
    callback=_parse_gain,
    help=f"Exit with status {THRESHOLD_EXIT_CODE} if a retraining would gain more than this, such as 2%.",
)
@click.option("--key", help="Compare only this key, if there is a clustering for each key.")
@click.option("--json", "as_json", is_flag=True, help="Print each report as a line of JSON.")
@click.option(
    "--config",
    envvar="STREAMPROC_CONFIG",
    metavar="FILE",
    help="Without FILE, the stream's settings.  [default: streamproc.toml]",
)
@options.create_mode_option(*MODE_TRAITS)
@record_flags
@options.read_flags
@options.point_flags
def report_drift(
    paths: tuple[str, ...],
    baseline: str | None,
    max_gain: float | None,
    key: str | None,
    as_json: bool,
    config: str | None,
    **file_options: object,
) -> None:
    """Report what a retraining would gain over a baseline, which clusters grew or shrank, and which are new.

    FILE is read as `streamproc cluster` reads it, with the baseline's columns, metric and scale. Without FILE, the
    points are the stream's, up to the last event written. That needs no worker.
    """
    if paths:
        _reject_options(["config"], "applies to a stream; leave it or FILE out")
        baselines = _load_baselines(baseline, key)
        sketch = _sketch_files(paths, baselines, file_options)
    else:
        from streamproc.admin.export import build_merged_sketch

        _reject_options(file_options, "applies to a file; name one, or leave it out")
        try:
            stream_config = load_config(config)
        except UserError as error:
            raise UserError(f"{error}. To compare a file instead of a stream, name it") from None
        baselines = _load_baselines(baseline or stream_config.drift.baseline, key)
        sketch = build_merged_sketch(stream_config).sketch
    exceeded_count = 0
    for index, drift in enumerate(_measure_keys(sketch, baselines, key)):
        if index and not as_json:
            click.echo()
        _print_drift(drift, as_json)
        gain = math.inf if drift.retrain_gain is None else drift.retrain_gain
        exceeded_count += max_gain is not None and gain > max_gain
    if exceeded_count:
        keys = f" for {exceeded_count:,} of {len(baselines):,} keys" if len(baselines) > 1 else ""
        click.echo(f"The gain exceeds --max-gain {max_gain:.2%}{keys}", err=True)
        raise SystemExit(THRESHOLD_EXIT_CODE)


def _reject_options(names: Container[str], reason: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {reason}")


def _load_baselines(path: str | None, key: str | None) -> Baselines:
    """Return the baselines to compare with, by key. They are validated before any points are read."""
    from streamproc.results.drift import validate_baseline_record

    if path is None:
        raise click.UsageError("name the earlier clustering with --baseline; save one with --json")
    baselines = load_clusterings(path)
    if key is not None:
        if (baseline := baselines.get(key, baselines.get(None))) is None:
            raise UserError(f"{path} has no clustering of the key {key!r}; keys are case-sensitive")
        baselines = {key: baseline}
    # In the output of `tail`, a key that has ended has no clusters.
    baselines = {name: record for name, record in baselines.items() if record.clusters} or baselines
    try:
        for baseline in baselines.values():
            validate_baseline_record(baseline)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return baselines


def _sketch_files(paths: tuple[str, ...], baselines: Baselines, file_options: options.CliOptions) -> Any:
    """Sketch the files. The baselines supply the settings that define distances, unless an option does."""
    from streamproc.files.inference import SettingOverrides
    from streamproc.files.request import FileClusteringRequest
    from streamproc.files.sketching import sketch_file
    from streamproc.files.source import ReadOptions

    baseline = next(iter(baselines.values()))
    defaults = {
        "metric": baseline.metric,
        "fill": baseline.fill and tuple(baseline.fill),
        "weight": baseline.weight,
        "group": None if baseline.group is None else baseline.group_column,
        "key_by": baseline.key_column,
        "configured_columns": baseline.columns,
    }
    values = dict(file_options) | {
        name: file_options.get(name) or value or None for name, value in defaults.items()
    }
    overrides = options.build_dataclass(SettingOverrides, values)
    if overrides.scale == "auto":
        overrides = replace(overrides, scale=tuple(baseline.scale) if baseline.scale else "none")
    if baseline.projection is not None:
        overrides = replace(overrides, project=baseline.projection[0], seed=baseline.projection[1])
    validate_file_window_options(overrides)
    # The query sizes the sketch. One that lists points also makes it store text ids.
    query = QueryOptions(k=max(len(each.clusters) for each in baselines.values()), isolated=1)
    request = FileClusteringRequest(paths, options.build_dataclass(ReadOptions, values), overrides, query, {})
    return sketch_file(request, display).sketch


def _measure_keys(sketch: Any, baselines: Baselines, selected_key: str | None) -> Iterable[Drift]:
    """Yield the report of each of `baselines`, against the `Sketch` or `KeyedSketch` of the live points."""
    from sketches import KeyedSketch
    from streamproc.results import QUERY_ERRORS
    from streamproc.results.drift import build_drift_record

    is_keyed = isinstance(sketch, KeyedSketch)
    if is_keyed and None in baselines:
        raise UserError("the points have keys, but the baseline has none; choose one with --key")
    if not is_keyed and None not in baselines:
        raise UserError("the points have no keys; leave --key out, and use a baseline without keys")
    if is_keyed and selected_key is None and (new_keys := set(sketch) - baselines.keys()):
        display.print_notes([f"Live keys without a baseline: {len(new_keys):,}, such as {min(new_keys)!r}"])
    for key, baseline in baselines.items():
        coreset = sketch.coreset(key) if is_keyed else sketch.coreset()
        count = max(sketch.get_counts([key])[key], 0) if is_keyed else len(sketch)
        try:
            yield build_drift_record(structs.replace(baseline, key=key), coreset, count, sketch.settings.seed)
        except QUERY_ERRORS as error:
            raise UserError(f"{'' if key is None else f'key {key!r}: '}{error}") from None


def _print_drift(drift: Drift, as_json: bool) -> None:
    if as_json:
        click.echo(protocol.encode(drift))
        return
    gain, low, high = (
        "infinity" if value is None else f"{value:z.2%}"
        for value in (drift.retrain_gain, *drift.retrain_gain_interval)
    )
    click.echo(
        f"{'' if drift.key is None else f'Key {drift.key!r}: '}{drift.points:,} points, {drift.objective} with "
        f"k = {drift.k}: a retraining would gain {gain} ({'exact' if drift.exact else f'{low} to {high}'})"
    )
    changes = [
        (str(change.cluster), *map(display.format_number, (change.baseline_size, change.size)))
        for change in drift.size_changes
    ]
    _print_rows("Clusters that grew or shrank", ("cluster", "baseline size", "size"), changes)
    groups = [
        (display.format_number(each.size), str(each.nearest_cluster), _format_examples(each))
        for each in drift.new_clusters
    ]
    _print_rows("New clusters", ("size", "nearest cluster", "examples"), groups)
    for warning in drift.warnings:
        click.echo(f"Warning: {warning}", err=True)


def _format_examples(cluster: NewCluster) -> str:
    if cluster.example_ids:
        return ", ".join(map(display.format_id, cluster.example_ids))
    coordinates = [f"{value:.7g}" for value in cluster.center[: display.MAX_PRINTED_COORDINATES]]
    return f"no ids; around {', '.join(coordinates)}{', ...' * (len(coordinates) < len(cluster.center))}"


def _print_rows(title: str, headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    suffix = f", of which --json lists all and these are the {MAX_PRINTED_ROWS} largest" * (
        len(rows) > MAX_PRINTED_ROWS
    )
    click.echo(f"{title}: {len(rows) or 'none'}{suffix}")
    if rows:
        table = display.create_table(*headings[:-1])
        table.add_column(headings[-1], overflow="fold")
        for row in rows[:MAX_PRINTED_ROWS]:
            table.add_row(*row)
        display.create_console().print(table)
