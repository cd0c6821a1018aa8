"""The tables of streamproc.toml, such as [points] and [web], each with its own validation."""

import math
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from sketches.limits import MAX_DIM, MAX_ID_BYTES, MIN_ID_BYTES
from streamproc.conditions import parse_conditions
from streamproc.errors import ConfigError
from streamproc.protocol import ClusterCount, Objective, SolverOptions

MAX_SEED = 2**32 - 1
EVENT_FIELDS = ("op", "id", "old")
DEFAULT_PORT = 6066
DEFAULT_K = 20
MIN_TOKEN_LENGTH = 16
_UNIT_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}

Dtype = Literal[
    "float64", "float32", "float16", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
]
Method = Literal["strata", "telescoping", "heavy-cells"]
Metric = Literal["euclidean", "cosine", "haversine"]
Name = Annotated[str, Meta(min_length=1)]


def parse_duration(duration: str) -> float:
    """Return the seconds in a duration such as "500ms", "5s", "1.5m", "1h" or "7d".

    Raises:
        ConfigError: `duration` is malformed or zero.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)", duration)
    if not match or float(match[1]) == 0:
        raise ConfigError(f'{duration!r} is not a duration above zero; write it like "500ms", "5s" or "1h"')
    return float(match[1]) * _UNIT_SECONDS[match[2]]


class _SettingsTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An immutable table that refuses unknown settings."""


class PointSettings(_SettingsTable, frozen=True):
    """The [points] table: the fields of a point and its storage. Every setting is part of the fingerprint."""

    dim: Annotated[int, Meta(ge=1, le=MAX_DIM)] = 0  # taken from `columns` when left out
    columns: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_DIM)] | None = None
    vector: Name | None = None  # the field that holds all `dim` coordinates, if it is not `point`
    dtype: Dtype = "float64"
    delta: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    max_k: ClusterCount = 20
    seed: Annotated[int, Meta(ge=0, le=MAX_SEED)] = 0
    origin: tuple[float, ...] | None = None
    metric: Metric = "euclidean"
    scale: tuple[float, ...] | None = None  # distances are measured after dividing each coordinate by this
    fill: tuple[float, ...] | None = None  # replaces a missing coordinate
    weight: Name | None = None  # the field that holds a point's weight
    group: Name | None = None  # the field that holds a point's group
    method: Method = "strata"
    project: Annotated[int, Meta(ge=1)] | None = None  # the dimension after a random projection
    store_ids: bool | Annotated[int, Meta(ge=MIN_ID_BYTES, le=MAX_ID_BYTES)] = (
        False  # or the bytes for a text id
    )
    compact: bool = False
    # Set by `make_config` when it reorders haversine `columns` to longitude, latitude. A record that gives its
    # point as a list then has the latitude first.
    latitude_first: bool = False

    def __post_init__(self) -> None:
        if self.columns is not None:
            if self.dim not in (0, len(self.columns)):
                raise ConfigError(
                    f"dim is {self.dim} but there are {len(self.columns)} columns; leave dim out, "
                    'or name one field that holds a whole point with vector = "NAME"'
                )
            if self.vector is not None:
                raise ConfigError("vector and columns both say where the coordinates are; set only one")
            if len(set(self.columns)) < len(self.columns):
                raise ConfigError("columns names one column twice")
            if reserved := [name for name in self.columns if name in EVENT_FIELDS]:
                raise ConfigError(f"{reserved[0]!r} is a reserved event field and cannot be a coordinate")
            force_setattr(self, "dim", len(self.columns))
        if self.vector in EVENT_FIELDS:
            raise ConfigError(f"{self.vector!r} is a reserved event field and cannot be the vector")
        if self.vector is not None and not self.dim:
            raise ConfigError(f"set dim to the number of coordinates in {self.vector!r}")
        for role, field in (("weight", self.weight), ("group", self.group)):
            if field is not None and field in (*EVENT_FIELDS, "point", self.vector):
                raise ConfigError(f"{field!r} is a reserved event field and cannot be the {role}")
        if self.group is not None and self.group in (self.weight, *(self.columns or ())):
            raise ConfigError(f"{self.group!r} cannot be both the group and a coordinate or the weight")
        if not self.dim:
            raise ConfigError('set either dim = 2 or columns = ["lon", "lat"]')
        if self.delta is not None and self.dtype != "float64":
            raise ConfigError("delta chooses the dtype itself; set only one of the two")
        for name in ("origin", "scale", "fill"):
            values = getattr(self, name)
            if values is not None and (len(values) != self.dim or not all(map(math.isfinite, values))):
                raise ConfigError(f"{name} needs {self.dim} finite numbers, one for each coordinate")
        if self.scale is not None and min(self.scale) <= 0:
            raise ConfigError("scale divides the coordinates, so each of its numbers must be above zero")
        if self.metric == "haversine" and self.dim != 2:
            raise ConfigError(f"haversine needs two coordinates, longitude and latitude, not {self.dim}")
        if self.metric == "haversine" and self.scale is not None:
            raise ConfigError("haversine measures in km and takes no scale; leave scale out")
        if self.latitude_first and (self.metric != "haversine" or self.columns is None):
            raise ConfigError('latitude_first needs metric = "haversine" and columns; remove it')

    def require_positional_order(self, argument: str) -> None:
        """Raise `ConfigError` if the coordinate order of an array, passed as `argument`, would be ambiguous."""
        if self.latitude_first:
            raise ConfigError(
                f"{argument} has no column names, so its order is ambiguous: the configuration lists the latitude "
                "first, but haversine clusterings have the longitude first. Pass a data frame with the columns "
                f"{' and '.join(self.columns or ())}"
            )

    def get_sketch_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `sketches.Sketch`."""
        options = msgspec.to_builtins(self)
        for name in ("columns", "vector", "fill", "weight", "group", "latitude_first"):
            options.pop(name, None)
        return options | {"weighted": self.weight is not None, "grouped": self.group is not None}


class RecordSettings(_SettingsTable, frozen=True):
    """The [records] table: the format of the events topic. Every setting is part of the fingerprint."""

    format: Literal["events", "debezium"] = "events"
    id: Name = "id"  # the field that holds the id
    id_from: Literal["either", "key", "field"] = "either"  # in table mode. Under "either" the two must agree
    timestamp: Name | None = None  # the field that holds the event time; None uses the Kafka record's
    where: dict[str, Any] = {}  # the conditions, by field, that a live row meets
    delete_when: dict[str, Any] = {}  # the conditions, by field, that make a record a deletion
    protobuf_descriptor: Name | None = None  # the path of a FileDescriptorSet; not part of the fingerprint
    protobuf_message: Name | None = None  # the full name of the records' message type in that file

    def __post_init__(self) -> None:
        for name in ("where", "delete_when"):
            force_setattr(self, name, parse_conditions(getattr(self, name), name))
        if (self.protobuf_descriptor is None) != (self.protobuf_message is None):
            raise ConfigError(
                'protobuf_descriptor = "FILE" and protobuf_message = "package.Message" are both required for '
                "Protobuf without a Schema Registry; set both or neither"
            )

    @property
    def has_rules(self) -> bool:
        return bool(self.where or self.delete_when)


class ClusteringSettings(SolverOptions, frozen=True, kw_only=True):
    """The [clustering] table: the options of the scheduled clustering. They can change between runs."""

    objective: Objective = "k-median"
    every: str = "5s"
    reuse_ids: bool = False  # whether cluster ids stay 0 to k - 1

    def __post_init__(self) -> None:
        parse_duration(self.every)
        if self.k is None and self.opening_cost is None:
            force_setattr(self, "k", DEFAULT_K)

    @property
    def every_seconds(self) -> float:
        return parse_duration(self.every)


class DriftSettings(_SettingsTable, frozen=True):
    """The [drift] table: the leader's comparison of the live points with a saved clustering."""

    baseline: Name | None = None  # the path of the file, which is read for each comparison
    every: str = "1m"  # the pause between comparisons

    def __post_init__(self) -> None:
        parse_duration(self.every)


class WebSettings(_SettingsTable, frozen=True):
    """The [web] table: the worker's HTTP server."""

    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = DEFAULT_PORT
    allowed_hosts: tuple[str, ...] = ()  # names for the server besides localhost and the machine's own
    page: bool | None = None  # serve the live page and /api/*; None serves them only on a loopback address
    token: str | None = None  # the bearer token that /api/* requires

    def __post_init__(self) -> None:
        if self.token is not None:
            # A secret that was created from a file ends in that file's line break.
            force_setattr(self, "token", token := self.token.rstrip("\r\n"))
            if len(token) < MIN_TOKEN_LENGTH or not re.fullmatch(r"[!-~]+", token):
                raise ConfigError(
                    f"token must have at least {MIN_TOKEN_LENGTH} printable ASCII characters and no spaces; "
                    "generate one with `openssl rand -hex 32`"
                )

    def __repr__(self) -> str:
        # The default representation would include `token`.
        return f"WebSettings(host={self.host!r}, port={self.port!r}, page={self.page!r}, ...)"


class LogSettings(_SettingsTable, frozen=True):
    """The [log] table."""

    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
