"""The settings of a sketch, and the table sizes that follow from them."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from sketches.errors import InvalidInputError
from sketches.limits import DEFAULT_ID_BYTES, MAX_DIM, MAX_ID_BYTES, MAX_K, MIN_ID_BYTES
from sketches.space import Projection, Space, create_space, validate_column_values
from sketches.validation import GROUP_NAME_BYTES, validate_column_names, validate_integer

MAX_PROJECTED = 1_024
MIN_WEIGHT, MAX_WEIGHT = 1e-15, 1e15  # the range that the fixed-point cell counters can sum
MAX_STRATUM_BYTES = 8 << 30
MIN_WIDE_DIM, MIN_WIDE_SIZE = 64, 1 << 16  # the second is dim × max_k
DTYPES = ("float64", "float32", "float16", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
METHODS = ("strata", "telescoping", "heavy-cells")

SLOTS = 4  # the number of buckets in a grid level over which the points of one cell are spread
PLAIN_ROWS = 3
COMPACT_PLAIN_BUCKETS = 36  # for each of max_k clusters
COMPACT_SAMPLE_SHARE = COMPACT_PLAIN_BUCKETS * 5 / 512  # of the default sample
GROUP_WORDS = GROUP_NAME_BYTES // 8


@dataclass(frozen=True)
class Settings:
    """The validated options of `Sketch`. The field names are keys in stored files."""

    dim: int
    dtype: str = "float64"
    max_k: int = 20
    seed: int = 0
    delta: int | None = None
    origin: tuple[float, ...] | None = None
    metric: str = "euclidean"
    scale: tuple[float, ...] | None = None
    weighted: bool = False
    grouped: bool = False
    columns: tuple[str, ...] | None = None
    method: str = "strata"
    project: int | None = None
    store_ids: int = 0  # the bytes for a text id, a multiple of 8
    compact: bool = False

    @cached_property
    def space(self) -> Space:
        projection = None if self.project is None else Projection(self.dim, self.project, self.seed)
        return Space(self.metric, self.scale, projection)

    @cached_property
    def stored_dim(self) -> int:
        return self.project or self.dim

    @cached_property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @cached_property
    def point_words(self) -> int:
        return -(-self.stored_dim * self.stored_dtype.itemsize // 8)

    @cached_property
    def payload_words(self) -> int:
        """The number of 64-bit words in an item's payload."""
        return self.id_columns.stop + GROUP_WORDS * self.grouped

    @cached_property
    def id_columns(self) -> slice:
        """The words of a payload that hold a text id. They follow the weight and precede the group."""
        start = self.point_words + self.weighted
        return slice(start, start + self.store_ids // 8)

    @cached_property
    def max_list_length(self) -> int:
        """The number of items above which a stratum is smaller as tables than as a list."""
        return PLAIN_ROWS * self.plain_buckets + 4 * self.level_buckets

    # The sizes below are part of the stored format.

    @cached_property
    def _size_units(self) -> int:
        # In high dimension a grid cell holds either one point or most of them. The level tables and the counters
        # then serve only outlying and repeated points, whose number does not grow with max_k.
        units = max(self.max_k // 16, min(self.max_k, 20)) if self.compact else self.max_k
        return max(units, 10)  # smaller tables would save little, and would often fail to decode

    @cached_property
    def level_buckets(self) -> int:
        return SLOTS * (self._size_units * 32 // 5)

    @cached_property
    def plain_buckets(self) -> int:
        return max(self._size_units * 512 // 5, COMPACT_PLAIN_BUCKETS * self.max_k)

    @cached_property
    def counters_per_level(self) -> int:
        return self._size_units * 4096 // 5

    @cached_property
    def heavy_hitter_buckets(self) -> int:
        # Use 1 to 2 MB per stratum, with as close to 256 buckets as that allows, and at least 32.
        per_megabyte = 4096 // (self.payload_words + 1)
        return max(per_megabyte, min(256, 2 * per_megabyte + 8), 32) * self._size_units // 20

    def require_equal(self, other: Settings) -> None:
        """Raise `InvalidInputError` unless sketches with these and the `other` settings can be added."""
        for field in fields(self):
            value, other_value = getattr(self, field.name), getattr(other, field.name)
            if value != other_value and (
                field.name != "columns" or (value and other_value)
            ):  # names can be set later
                raise InvalidInputError(
                    f"these sketches differ in {field.name} ({value} and {other_value}): "
                    f"create both with the same {field.name}"
                )


def is_wide(dim: int, max_k: int) -> bool:
    """Return whether points have a high dimension, and tables of the default size would take hundreds of MB."""
    return dim >= MIN_WIDE_DIM and dim * max_k >= MIN_WIDE_SIZE


def _validate_dtype(dtype: Any, delta: int | None) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError, ValueError, SyntaxError:
        name = None
    if name not in DTYPES:
        raise InvalidInputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if delta is None:
        return str(name)
    narrowest = np.min_scalar_type(delta).name
    if name not in ("float64", narrowest):
        raise InvalidInputError(f"delta={delta} stores points as {narrowest}, not {name}: omit dtype")
    return narrowest


def validate_id_bytes(store_ids: Any) -> int:
    """Return the bytes that the option `store_ids` reserves for a text id.

    Raises:
        InvalidInputError: `store_ids` is neither a boolean nor a number of bytes in range.
    """
    if isinstance(store_ids, bool | np.bool_) or (type(store_ids) is int and not store_ids):
        return DEFAULT_ID_BYTES * bool(store_ids)
    byte_count = validate_integer(store_ids, "store_ids, unless it is a boolean,", MIN_ID_BYTES, MAX_ID_BYTES)
    return -(-byte_count // 8) * 8


def create_settings(
    dim: Any,
    dtype: Any = "float64",
    max_k: Any = 20,
    seed: Any = 0,
    delta: Any = None,
    origin: Any = None,
    metric: Any = "euclidean",
    scale: Any = None,
    weighted: Any = False,
    grouped: Any = False,
    columns: Any = None,
    method: Any = "strata",
    project: Any = None,
    store_ids: Any = False,
    compact: Any = False,
) -> Settings:
    """Validate the options of `Sketch` and return them in canonical form.

    Raises:
        InvalidInputError: An option is out of range, or two options conflict.
    """
    dim = validate_integer(dim, "dim", 1, MAX_DIM)
    delta = None if delta is None else validate_integer(delta, "delta", 1, 2**53)
    space = create_space(dim, metric, scale)
    if metric == "cosine" and origin is not None:
        raise InvalidInputError("the cosine metric measures directions from zero: omit origin")
    settings = Settings(
        dim=dim,
        dtype=_validate_dtype(dtype, delta),
        max_k=validate_integer(max_k, "max_k", 1, MAX_K),
        seed=validate_integer(seed, "seed", 0, 2**64 - 1),
        delta=delta,
        origin=None if origin is None else validate_column_values("origin", origin, dim),
        metric=space.metric,
        scale=space.scale,
        weighted=bool(weighted),
        grouped=bool(grouped),
        columns=validate_column_names(columns, dim),
        method=method,
        project=None if project is None else validate_integer(project, "project", 1, min(dim, MAX_PROJECTED)),
        store_ids=validate_id_bytes(store_ids),
        compact=bool(compact),
    )
    _require_compatible(settings)
    stratum_bytes = _estimate_stratum_bytes(settings)
    if stratum_bytes > MAX_STRATUM_BYTES:
        raise InvalidInputError(
            f"dim={dim} with max_k={settings.max_k} would need {stratum_bytes >> 30} GB for each doubling of the data: "
            f"lower max_k{'' if compact else ', set compact'}, or use a narrower dtype"
        )
    return settings


def _require_compatible(settings: Settings) -> None:
    if not isinstance(settings.method, str) or settings.method not in METHODS:
        raise InvalidInputError(f"method must be one of {', '.join(METHODS)}, not {settings.method!r}")
    names = "origin", "scale", "weighted", "grouped", "project", "store_ids", "compact"
    options_in_use = {name for name in names if getattr(settings, name)}
    options_in_use.add(settings.metric)
    if settings.method != "strata" and (conflicts := options_in_use - {"euclidean", "haversine"}):
        raise InvalidInputError(
            f"method={settings.method!r} does not take {min(conflicts)}: use the default method"
        )
    if settings.project and (conflicts := options_in_use & {"origin", "scale", "haversine"}):
        raise InvalidInputError(f"project cannot be combined with {min(conflicts)}: omit one of them")
    if settings.project and settings.dtype not in ("float64", "float32"):
        raise InvalidInputError("project stores real numbers: use dtype float32 or float64, and no delta")


def _estimate_stratum_bytes(settings: Settings) -> int:
    # Points of different magnitudes use different levels, so a stratum has more levels than one point.
    level_count = 12 if np.can_cast(settings.stored_dtype, np.float32) else 18
    bucket_count = PLAIN_ROWS * settings.plain_buckets + level_count * settings.level_buckets
    return 8 * (settings.payload_words + 4) * bucket_count


def estimate_memory_bytes(settings: Settings, points: int, with_ids: bool = True) -> int:
    """Return the approximate memory of a sketch that holds `points` distinct points."""
    table_strata = (points // (2 * settings.max_list_length)).bit_length()
    heavy_hitter_bytes = 0 if with_ids else 256 * (settings.payload_words + 1) * settings.heavy_hitter_buckets
    counter_bytes = (
        16 * 8 * settings.counters_per_level * (4 if settings.weighted else 1) if table_strata else 0
    )
    return (
        table_strata * (_estimate_stratum_bytes(settings) + heavy_hitter_bytes)
        + counter_bytes
        + (points >> table_strata) * 8 * (settings.payload_words + 4)
    )
