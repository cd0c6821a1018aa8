"""Inference of mode, metric, scale, fill, dtype and origin from a file's statistics."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sketches.geography import LATITUDE_WORDS, LONGITUDE_WORDS, is_latitude_first, split_words
from sketches.limits import DEFAULT_ID_BYTES, MAX_ID_BYTES
from sketches.space import MAX_COORDINATE
from streamproc.column_names import format_columns_option, format_names
from streamproc.conditions import Condition
from streamproc.errors import UserError
from streamproc.files.parsing import get_hemispheres
from streamproc.files.row_filter import RowFilter
from streamproc.files.source import FileSource, ReadOptions, SourceSchema
from streamproc.files.statistics import ColumnStatistics

MAX_SPREAD_RATIO = 10  # beyond it, the narrower column contributes under 1% of a squared distance
MIN_ARRAY_DIM = 16  # this many numbered columns may be an embedding or an image
MAX_ORIGIN_DISTANCE = 1000  # in standard deviations

# Columns whose names differ only in a word of one of these sets share a unit.
_UNIT_FAMILIES = (
    LONGITUDE_WORDS | LATITUDE_WORDS,
    {"x", "y", "z"},
    {"easting", "northing"},
    {"red", "green", "blue"},
)
_COLOR_CHANNELS = ({"r", "g", "b"}, {"r", "g", "b", "a"})


@dataclass(frozen=True)
class SettingOverrides:
    """The settings that the user chose. None, or "auto" for `scale`, leaves a setting to be inferred."""

    mode: str | None = None
    metric: str | None = None
    scale: str | tuple[float, ...] = "auto"  # or "none", "standard" or numbers
    fill: str | tuple[float, ...] | None = None  # "mean", "median" or numbers
    dtype: str | None = None
    delta: int | None = None
    max_k: int | None = None
    seed: int = 0
    method: str | None = None
    project: int | None = None
    store_ids: int | None = None
    compact: bool | None = None
    key_by: str | None = None
    timestamp: str | None = None
    window: str | None = None
    where: Mapping[str, Condition] = field(default_factory=dict)
    delete_when: Mapping[str, Condition] = field(default_factory=dict)

    @property
    def uses_strata(self) -> bool:
        """Whether `method` is the default one."""
        return self.method in (None, "strata")

    @property
    def forbids_transforms(self) -> bool:
        """Whether `method` or `project` selects a sketch that takes no scale and no origin."""
        return bool(self.project) or self.method in ("telescoping", "heavy-cells")

    def rename_fields(self, names: Mapping[str, str]) -> SettingOverrides:
        """Return these settings with each field spelled as in `names`, since a worker matches letter case."""
        return replace(
            self,
            key_by=self.key_by and names[self.key_by],
            timestamp=self.timestamp and names[self.timestamp],
            where={names[path]: condition for path, condition in self.where.items()},
            delete_when={names[path]: condition for path, condition in self.delete_when.items()},
        )


@dataclass(frozen=True)
class InferredSettings:
    """A mode and the settings of `[points]`, where None means the default.

    `notes` explain the choices to the user, and do not affect equality.
    """

    mode: str
    points: dict[str, object]
    columns: tuple[str, ...] | None
    dim: int
    notes: list[str] = field(default_factory=list, compare=False)
    id_bytes: int = 0  # the value of `store_ids` that the ids need, or 0 if they need none or are too long

    @property
    def metric(self) -> str:
        return str(self.points["metric"] or "euclidean")


def create_statistics(source: FileSource, overrides: SettingOverrides) -> ColumnStatistics:
    """Return empty statistics for the rows of `source` that pass the rules in `overrides`."""
    row_filter = None
    if overrides.where or overrides.delete_when or overrides.window:
        row_filter = RowFilter(source.schema.dim, overrides.where, overrides.delete_when)
    return ColumnStatistics(source.schema, overrides.fill is not None, row_filter)


def collect_statistics(source: FileSource, overrides: SettingOverrides) -> ColumnStatistics:
    """Consume every batch of `source`, since the first rows misrepresent a sorted or drifting file."""
    statistics = create_statistics(source, overrides)
    for batch in source.batches:
        statistics.add_batch(batch)
    return statistics


def infer_settings(
    source: FileSource, statistics: ColumnStatistics, overrides: SettingOverrides
) -> InferredSettings:
    """Choose each setting that `overrides` leaves open, from the `statistics` of `source`.

    Raises:
        UserError: If removals cannot be matched to points, or longitudes or latitudes are out of range.
    """
    schema, notes = source.schema, list[str]()
    overrides = _restrict_to_method(overrides, schema.dim)
    mode = overrides.mode or _infer_mode(source, statistics, overrides, notes)
    has_exact_removals = not statistics.incomplete_removal and not schema.operation_format.has_upserts
    mean, deviation = statistics.compute_moments(subtracts_deletions=has_exact_removals)
    metric = overrides.metric or _infer_metric(source, statistics, mean, overrides, notes)
    scale, fill = (_broadcast_numbers(value, schema.dim) for value in (overrides.scale, overrides.fill))

    if isinstance(overrides.fill, str):
        values = mean if overrides.fill == "mean" else statistics.compute_median()
        is_integral = overrides.delta or "int" in (overrides.dtype or "")
        fill = [float(round(value)) if is_integral else float(f"{value:.12g}") for value in values]
    if overrides.scale == "standard":
        scale = _round_scales(deviation)
    elif overrides.scale == "auto" and metric == "euclidean" and not overrides.delta:
        scale = _infer_scale(schema, statistics, deviation, notes)
    dtype = overrides.dtype
    if not dtype and not overrides.delta and fill is None:
        dtype = _infer_dtype(schema, statistics, metric)
        dtype = "float32" if overrides.project and dtype != "float64" else dtype
    origin = None
    if (
        metric == "euclidean"
        and not overrides.forbids_transforms
        and _is_far_from_zero(mean, deviation, scale or [1])
    ):
        origin = [float(f"{value:.15g}") for value in mean]

    columns = schema.columns
    if metric == "haversine" and columns and len(columns) == 2 and is_latitude_first(columns):
        columns, fill = columns[::-1], fill and fill[::-1]
    points: dict[str, object] = {
        "vector": None if schema.vector == "point" else schema.vector,
        "dtype": dtype,
        "delta": overrides.delta,
        "origin": origin,
        "metric": metric,
        "scale": scale,
        "fill": fill,
        "weight": schema.weight,
        "group": schema.group,
    }
    # The margin allows for the later ids of a stream.
    id_bytes = math.ceil(1.5 * statistics.stored_id_bytes / DEFAULT_ID_BYTES) * DEFAULT_ID_BYTES
    return InferredSettings(mode, points, columns, schema.dim, notes, id_bytes * (id_bytes <= MAX_ID_BYTES))


def derive_settings_without_sample(
    dim: int | None, options: ReadOptions, overrides: SettingOverrides
) -> InferredSettings:
    """Return the settings that the user's options alone determine.

    Raises:
        UserError: If the coordinates are not stated, or a setting needs data.
    """
    columns = tuple(options.columns or ()) or None
    if not (dim := dim or len(columns or ())):
        raise UserError("say what a point is, with --sample FILE, --columns lon,lat or --dim 2")
    if overrides.scale == "standard" or isinstance(overrides.fill, str):
        raise UserError(
            "a mean, median or standard scale is taken from data; add --sample FILE, or give numbers"
        )
    vector = None
    if columns and len(columns) == 1 and dim > 1:
        vector, columns = columns[0], None
    elif columns and len(columns) != dim:
        raise UserError(f"--dim is {dim}, but --columns names {len(columns)} coordinates; leave --dim out")
    points: dict[str, object] = {
        "vector": vector,
        "dtype": overrides.dtype,
        "delta": overrides.delta,
        "metric": overrides.metric,
        "scale": _broadcast_numbers(overrides.scale, dim),
        "fill": _broadcast_numbers(overrides.fill, dim),
        "weight": options.weight,
        "group": options.group,
    }
    return InferredSettings(overrides.mode or _get_default_mode(overrides), points, columns, dim)


def _broadcast_numbers(value: str | tuple[float, ...] | None, dim: int) -> list[float] | None:
    """Return one number for each coordinate, or None if `value` is a keyword."""
    return list(value * dim if len(value) == 1 else value) if isinstance(value, tuple) else None


def _restrict_to_method(overrides: SettingOverrides, dim: int) -> SettingOverrides:
    """Fix the settings for which inference could choose a value that `method` or `project` rejects."""
    if not overrides.forbids_transforms:
        return overrides
    may_be_rejected = dim == 2 if overrides.project else dim > 2  # haversine, or cosine
    metric = overrides.metric or ("euclidean" if may_be_rejected else None)
    return replace(overrides, metric=metric, scale="none" if overrides.scale == "auto" else overrides.scale)


def _is_far_from_zero(mean: np.ndarray, deviation: np.ndarray, scale: list[float]) -> bool:
    if len(scale) not in (1, len(mean)) or min(scale) <= 0 or np.abs(mean).max() > MAX_COORDINATE:
        return False  # the scale or the row is rejected later, with a more specific message
    return bool(0 < MAX_ORIGIN_DISTANCE * (deviation / scale).max() < np.abs(mean / scale).max())


def _get_default_mode(overrides: SettingOverrides) -> str:
    if overrides.delete_when:
        return "table"
    return "window" if overrides.window else "events"


def _infer_mode(
    source: FileSource, statistics: ColumnStatistics, overrides: SettingOverrides, notes: list[str]
) -> str:
    operation_format, row_filter = source.schema.operation_format, statistics.row_filter
    if operation_format.has_upserts:
        cause = f"the column {operation_format.column} marks a change log, in which an update repeats its row's id"
        if not statistics.has_ids:
            raise UserError(
                f"{source.name}: {cause}; name the column of ids with --id, or pass --mode events if it has no updates"
            )
    elif statistics.incomplete_removal:
        location, line = statistics.incomplete_removal
        cause = f"{location.unit} {line} does not carry the point that it removes"
        if not statistics.has_ids:
            reason = (
                "the row has neither the point that it removes nor an id; name the column of ids with --id"
            )
            raise location.create_error(line, reason)
    elif overrides.window and (statistics.deleted_count or overrides.delete_when):
        cause = "rows are deleted as well as expired"
        if not statistics.has_ids:
            raise UserError(f"{source.name}: {cause}, which needs ids; name their column with --id")
    elif overrides.delete_when and statistics.has_ids and not operation_format.is_unordered:
        cause = "--delete-when deletes by id"
    elif row_filter and (row_filter.has_state_changes or (overrides.window and row_filter.has_repeated_ids)):
        notes.append(
            f"Table mode: values of {format_names([str(source.schema.id)])} repeat, so each id has one point, its "
            f"latest; --mode {'window' if overrides.window else 'events'} counts every row"
        )
        return "table"
    else:
        return "window" if overrides.window else "events"
    notes.append(f"Table mode: {cause}, so each id has one point, its latest")
    return "table"


def _infer_metric(
    source: FileSource,
    statistics: ColumnStatistics,
    mean: np.ndarray,
    overrides: SettingOverrides,
    notes: list[str],
) -> str:
    schema = source.schema
    if overrides.scale not in ("auto", "none") or overrides.delta or not statistics.inserted_count:
        return "euclidean"
    if schema.is_geometry:
        name = format_names([str(schema.vector)])
        if schema.dim > 2 or (np.abs(mean) > (360, 90)).any():
            notes.append(
                f"Euclidean distance, as the points in {name} are not in degrees of longitude and latitude"
            )
            return "euclidean"
        _check_degrees(source, statistics, {0: f"{name} longitude", 1: f"{name} latitude"})
        notes.append(
            f"Distances in km over the globe, as {name} holds point geometries; --metric euclidean turns that off"
        )
        return "haversine"
    columns = schema.columns or ()
    if pair := find_first_geographic_pair(columns):
        names = [columns[index] for index in pair]
        if schema.dim == 2:
            _check_degrees(source, statistics, dict(zip(pair, names, strict=True)))
            notes.append(
                f"Distances in km over the globe, as {format_names(names)} are longitude and latitude; "
                "--metric euclidean turns that off"
            )
            return "haversine"
        notes.append(
            f"All {schema.dim} columns are coordinates, so degrees count as plain numbers; for locations alone, "
            f"in km over the globe, pass {format_columns_option(names)}"
        )
    if schema.dim > 2 and statistics.is_unit_length and not statistics.is_integral:
        notes.append("Cosine distance, as every point has length 1; --metric euclidean turns that off")
        return "cosine"
    return "euclidean"


def find_first_geographic_pair(columns: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the first longitude and the first latitude, as a file of trips has two of each."""
    hemispheres = list(map(get_hemispheres, columns))
    return (hemispheres.index("EW"), hemispheres.index("NS")) if {"EW", "NS"} <= set(hemispheres) else None


def _check_degrees(source: FileSource, statistics: ColumnStatistics, names: dict[int, str]) -> None:
    """Raise `UserError` if the longitude or the latitude, in that order in `names`, is out of range."""
    (longitude, latitude), low, high = names, statistics.minimum, statistics.maximum
    if max(-low[latitude], high[latitude]) > 90 or low[longitude] < -180 or high[longitude] > 360:
        ranges = [f"{name!r} runs from {low[index]:g} to {high[index]:g}" for index, name in names.items()]
        raise UserError(
            f"{source.name}: {' and '.join(ranges)}, which is off the globe; correct those rows, "
            "or pass --metric euclidean if these are not degrees"
        )


def _infer_scale(
    schema: SourceSchema, statistics: ColumnStatistics, deviation: np.ndarray, notes: list[str]
) -> list[float] | None:
    names = schema.columns or [f"column {index + 1}" for index in range(schema.dim)]
    if (
        schema.vector
        or {name.lower() for name in names} in _COLOR_CHANNELS
        or _is_array(names, statistics, deviation)
    ):
        return None
    spreads = deviation.copy()
    for members in _group_by_unit(names):
        spreads[members] = np.sqrt(np.mean(deviation[members] ** 2))
    varying = np.flatnonzero(spreads)
    if not len(varying):
        return None
    widest, narrowest = int(spreads.argmax()), int(varying[spreads[varying].argmin()])
    if spreads[widest] <= MAX_SPREAD_RATIO * spreads[narrowest]:
        return None
    notes.append(
        f"Standardised the columns, as {format_names([names[widest]])} spreads "
        f"{spreads[widest] / spreads[narrowest]:,.0f} times as widely as {format_names([names[narrowest]])}; "
        "--scale none turns that off"
    )
    return _round_scales(spreads)


def _group_by_unit(names: Sequence[str]) -> list[list[int]]:
    """Return the indices of columns that share a unit, such as x and y, or pickup_lon and pickup_lat."""
    groups: dict[tuple[int, frozenset[str]], list[int]] = {}
    for index, name in enumerate(names):
        words = frozenset(split_words(name))
        for family_index, family in enumerate(_UNIT_FAMILIES):
            if len(words & family) == 1 and not re.search(r"\d", name):  # x1 and x2 are features, not axes
                groups.setdefault((family_index, words - family), []).append(index)
                break
    return list(groups.values())


def _is_array(names: Sequence[str], statistics: ColumnStatistics, deviation: np.ndarray) -> bool:
    """Return whether the columns are elements of one array, such as pixels, whose relative spreads are meaningful."""
    if len(names) < MIN_ARRAY_DIM or len({re.sub(r"\d+", "", name) for name in names}) > 1:
        return False
    return _fits_uint8(statistics) or bool(
        np.quantile(deviation, 0.95) <= MAX_SPREAD_RATIO * np.median(deviation)
    )


def _fits_uint8(statistics: ColumnStatistics) -> bool:
    return bool(statistics.is_integral and statistics.minimum.min() >= 0 and statistics.maximum.max() <= 255)


def _round_scales(spreads: np.ndarray) -> list[float]:
    return [float(f"{spread:.4g}") or 1.0 for spread in spreads]


def _infer_dtype(schema: SourceSchema, statistics: ColumnStatistics, metric: str) -> str:
    """Return a narrower type than float64 only with evidence that future rows will fit it too."""
    if schema.dtype != "float64":
        return schema.dtype if metric == "euclidean" or "float" in schema.dtype else "float64"
    is_array = schema.dim >= MIN_ARRAY_DIM
    if not statistics.inserted_count or statistics.is_integral:
        is_image = is_array and _fits_uint8(statistics) and statistics.maximum.max() == 255
        return "uint8" if is_image and metric == "euclidean" else "float64"
    # Below 8, float32 distinguishes all numbers with six decimals.
    is_rounded = (
        is_array
        and statistics.has_six_decimals
        and max(-statistics.minimum.min(), statistics.maximum.max()) < 8
    )
    return (
        "float32"
        if is_rounded or (statistics.fits_float32 and statistics.uses_float32_precision)
        else "float64"
    )
