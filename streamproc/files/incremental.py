"""Incremental sketching of a Delta table: its rows in the first run, and its change feed in later runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec

from streamproc.batches import Operation
from streamproc.checkpoint import CheckpointHeader, StreamIdentity
from streamproc.column_names import normalize_name
from streamproc.config import MODE_TRAITS, Config
from streamproc.errors import UserError
from streamproc.files.configuration import build_config, build_settings_document
from streamproc.files.delta import DeltaInput, find_top_level_column, is_delta_table
from streamproc.files.events import MissingValueCounts
from streamproc.files.inference import InferredSettings
from streamproc.files.operation_formats import OPERATION_FORMATS
from streamproc.files.request import FileClusteringRequest, ProgressReporter
from streamproc.files.sketching import FileSketch, load_query, sketch_file, sketch_source
from streamproc.files.source import EmptyInputError, RowBatch
from streamproc.files.state_file import StateManifest, load_state, save_state

_MODE = "events"  # each deletion in a change feed carries its row


def sketch_incrementally(
    request: FileClusteringRequest, state_path: Path, reporter: ProgressReporter
) -> FileSketch:
    """Bring the sketch in `state_path`, which is created if necessary, to the table's latest version.

    Raises:
        UserError: If the input is not one Delta table, or the state cannot be continued exactly. The file is
            then unchanged.
    """
    delta_input = _load_table(request)
    request = replace(request, path=delta_input, overrides=replace(request.overrides, mode=_MODE))
    if state_path.exists():
        manifest, saved_sketch = load_state(state_path)
        result = _continue_sketch(request, delta_input, manifest, saved_sketch, reporter)
        if manifest.table_version == delta_input.table.version():
            return result
        used_columns = list(manifest.column_types)
    else:
        result = sketch_file(request, reporter)
        used_columns = result.used_columns
        reporter.print_notes([f"Read version {delta_input.table.version()} of {delta_input.path}"])
    column_types = delta_input.get_column_types()
    names = {find_top_level_column(name, list(column_types)) for name in used_columns}
    manifest = StateManifest(
        table_id=str(delta_input.table.metadata().id),
        table_version=delta_input.table.version(),
        row_count=delta_input.count_rows(),
        column_types={name: column_types[name] for name in sorted(names)},
        options=_list_given_options(request),
        points=msgspec.to_builtins(result.config.points),
    )
    save_state(state_path, manifest, result.sketch.to_bytes())
    return result


def _load_table(request: FileClusteringRequest) -> DeltaInput:
    paths = request.path if isinstance(request.path, tuple) else (request.path,)
    if len(paths) > 1 or not is_delta_table(path := str(paths[0])):
        raise UserError("--state follows one Delta table; name its directory alone, or leave --state out")
    settings = request.config or request.overrides
    rules = request.config.records if request.config else request.overrides
    if MODE_TRAITS[settings.mode or _MODE].name != _MODE or settings.window or rules.delete_when:
        raise UserError(
            "--state takes its deletions from the change feed; use events mode, without a window or delete_when"
        )
    delta_input = DeltaInput.load(path)
    properties = delta_input.table.metadata().configuration
    if properties.get("delta.columnMapping.mode", "none") != "none":
        raise UserError(
            f"{path} uses column mapping, with which deltalake cannot read a change feed; leave --state out, "
            "or sketch the feed with Spark"
        )
    if properties.get("delta.enableChangeDataFeed", "").lower() != "true":
        raise UserError(
            f"--state reads the change feed, which {path} does not record; set the table property "
            "delta.enableChangeDataFeed to true"
        )
    column_names = set(map(normalize_name, delta_input.get_column_types()))
    if name := next((each.column for each in OPERATION_FORMATS if each.column in column_names), None):
        raise UserError(
            f"{path} has the operation column {name!r}, so its rows are events; leave --state out"
        )
    return delta_input


def _list_given_options(request: FileClusteringRequest) -> dict[str, Any]:
    """Return the options that determine the sketch and are not at their defaults, as JSON values by name."""
    options: dict[str, Any] = {"config": request.config.compute_fingerprint()} if request.config else {}
    for group in (request.read_options, request.overrides):
        defaults = type(group)()
        for field in fields(group):
            if (value := getattr(group, field.name)) != getattr(defaults, field.name):
                options[field.name] = value
    return msgspec.json.decode(msgspec.json.encode(options))


def _require_continuity(
    request: FileClusteringRequest, delta_input: DeltaInput, manifest: StateManifest
) -> None:
    path, table = delta_input.path, delta_input.table
    if str(table.metadata().id) != manifest.table_id:
        raise UserError(f"the state is of another table than {path}, or the table has been created again")
    if table.version() < manifest.table_version:
        raise UserError(
            f"the state is at version {manifest.table_version}, but {path} ends at version {table.version()}"
        )
    options = _list_given_options(request)
    if options.get("config") != manifest.options.get("config"):
        raise UserError(
            "the state was built with other settings than those of --config; repeat the first command"
        )
    for name in sorted(options.keys() | manifest.options.keys()):
        if (saved := manifest.options.get(name)) != options.get(name):
            described = "without it" if saved is None else f"with {msgspec.json.encode(saved).decode()}"
            raise UserError(
                f"--{name.replace('_', '-')} differs: the state was built {described}; repeat its options"
            )
    # The feed would state the deleted rows in the new type, so they would not cancel their insertions.
    column_types = delta_input.get_column_types()
    for name, saved_type in manifest.column_types.items():
        if column_types.get(name) != saved_type:
            raise UserError(
                f"column {name!r} of {path} has changed from {saved_type} to {column_types.get(name, 'nothing')}"
            )


def _restore_config(request: FileClusteringRequest, manifest: StateManifest) -> Config:
    """Return the saved `[points]` settings, with the current query as the scheduled clustering."""
    placeholder = InferredSettings(_MODE, {}, None, 1)
    document = build_settings_document("file", placeholder, request.overrides, request.query)
    config = build_config(document | {"points": manifest.points, "clustering": {}})
    document = build_settings_document("file", placeholder, request.overrides, load_query(request, config))
    return build_config(document | {"points": manifest.points})


@contextmanager
def _suggest_restart(request: FileClusteringRequest) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        remedy = f"To start again from the table's current rows, delete {request.state_path}"
        raise UserError(f"{error}. {remedy}") from None


def _continue_sketch(
    request: FileClusteringRequest,
    delta_input: DeltaInput,
    manifest: StateManifest,
    saved_sketch: bytes,
    reporter: ProgressReporter,
) -> FileSketch:
    with _suggest_restart(request):
        _require_continuity(request, delta_input, manifest)
    from streamproc.pipeline.modes.restore import create_empty_sketch  # loads the kernels

    config = request.config or _restore_config(request, manifest)
    query = load_query(request, config)
    sketch: Any = create_empty_sketch(config)
    with _suggest_restart(request):
        try:
            sketch += sketch.from_bytes(saved_sketch)
        except ValueError as error:
            raise UserError(f"the state's sketch cannot be used: {error}") from None
        if manifest.table_version == delta_input.table.version():
            reporter.print_notes([f"{delta_input.path} is still at version {manifest.table_version}"])
        elif (changes := _sketch_changes(request, delta_input, manifest, config, reporter)) is not None:
            sketch += changes
    header = CheckpointHeader(StreamIdentity(config.compute_fingerprint()), 0, {}, 0)
    return FileSketch(config, query, [], sketch, header, MissingValueCounts())


def _sketch_changes(
    request: FileClusteringRequest,
    delta_input: DeltaInput,
    manifest: StateManifest,
    config: Config,
    reporter: ProgressReporter,
) -> Any:
    """Return the signed sketch of the versions after that of `manifest`, or None if they change no row.

    Raises:
        UserError: If the change feed has a gap or an invalid row.
    """
    points, read_options = config.points, request.read_options
    if request.config is None:  # the columns were inferred from the first run's rows
        read_options = replace(
            read_options, columns=points.columns or [points.vector or "point"], dim=points.dim
        )
    feed = replace(delta_input, first_version=manifest.table_version + 1)
    inserted_count = deleted_count = 0

    def count_changes(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
        nonlocal inserted_count, deleted_count
        for batch in batches:
            deletion_count = int(batch.events.match_operation(Operation.DELETE).sum())
            inserted_count += len(batch.events) - deletion_count
            deleted_count += deletion_count
            yield batch

    try:
        with reporter.open_input(feed, read_options) as source:
            changes = sketch_source(request, replace(source, batches=count_changes(source.batches)), config)
        reporter.print_notes(changes.missing_counts.format_notes())
        sketch = changes.sketch
    except EmptyInputError:  # as after a compaction
        sketch = None
    row_count = delta_input.count_rows()
    expected_count = (
        None if manifest.row_count is None else manifest.row_count + inserted_count - deleted_count
    )
    if None not in (row_count, expected_count) and row_count != expected_count:
        raise UserError(
            f"the change feed of {feed.path} has a gap: it adds {inserted_count:,} rows and removes "
            f"{deleted_count:,}, but the table went from {manifest.row_count:,} rows to {row_count:,}"
        )
    versions = f"{feed.first_version} to {feed.table.version()}"
    reporter.print_notes(
        [f"Read versions {versions} of {feed.path}: {inserted_count:,} rows added, {deleted_count:,} removed"]
    )
    return sketch
