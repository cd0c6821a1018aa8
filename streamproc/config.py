"""The settings of one stream, as read from streamproc.toml."""

import dataclasses
import hashlib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr, replace

from sketches.geography import is_latitude_first
from streamproc import environment, solver_options
from streamproc.config_tables import (
    ClusteringSettings,
    DriftSettings,
    LogSettings,
    Name,
    PointSettings,
    RecordSettings,
    WebSettings,
    parse_duration,
)
from streamproc.errors import ConfigError
from streamproc.protocol import SITE_FIELDS

DEFAULT_BROKER = "127.0.0.1:9092"
DEFAULT_FILE = "streamproc.toml"

Mode = Literal["events", "table", "window"]

# Maps each alias to one canonical name, so that an override replaces the property under either name.
_KAFKA_ALIASES = {
    "sasl.mechanisms": "sasl.mechanism",
    "metadata.broker.list": "bootstrap.servers",
    "compression.codec": "compression.type",
    "sasl.oauthbearer.client.credentials.client.id": "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.credentials.client.secret": "sasl.oauthbearer.client.secret",
}
# The [points] settings that can change without changing the points that a table stores.
_SKETCH_ONLY_SETTINGS = ("max_k", "seed", "scale", "origin", "method", "compact")


@dataclasses.dataclass(frozen=True)
class ModeTraits:
    """The properties of a mode. Code outside `pipeline.modes` reads these and never compares mode names."""

    name: Mode
    allowed_operations: tuple[str, ...]
    requires_ids: bool = False  # a record sets or removes the point of its id, and record keys are read
    has_expiry: bool = False  # every record is an insertion that is removed by age
    resumes_from_checkpoint: bool = False  # a checkpoint alone restores a shard, with no replay
    uses_event_time: bool = False  # each event's own timestamp orders it and determines its expiry
    is_keyed: bool = False  # each value of `key_by` has its own sketch


MODE_TRAITS: dict[str, ModeTraits] = {
    "events": ModeTraits("events", ("insert", "delete", "update"), resumes_from_checkpoint=True),
    "table": ModeTraits("table", ("insert", "update", "upsert", "delete"), requires_ids=True),
    "window": ModeTraits("window", ("insert",), has_expiry=True),
}


class TopicNames(NamedTuple):
    events: str
    clusterings: str
    queries: str
    answers: str
    rejected: str
    state: str
    labels: str
    changelog: str


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The validated settings of one stream. Create it with `load_config` or `make_config`."""

    name: str
    points: PointSettings
    shards: Annotated[int, Meta(ge=1, le=1024)] = 1
    mode: Mode | None = None  # "table" for Debezium's records and "events" for others, when left out
    window: str | None = None  # how long a point lives, or in table mode an id after its latest record
    key_by: Name | None = None  # the field whose values each have their own clustering
    changelog: bool | None = None  # None keeps one if the topic cannot rebuild the index
    data_dir: str = "streamproc-data"  # where table mode keeps its index
    checkpoint_every: str = "10s"
    events_topic: str | None = None  # NAME.events when left out
    accept_missing_history: bool = False  # start on a topic whose oldest records have been deleted
    stall_after: str = "5m"
    labels: bool = False  # write each event's cluster to NAME.labels
    labels_at_once: bool = False  # label without waiting for a clustering that covers the event
    kafka: dict[str, Any] = {}
    records: RecordSettings = RecordSettings()
    schema_registry: dict[str, Any] = {}  # confluent-kafka's properties; `url` turns its framing on
    clustering: ClusteringSettings = ClusteringSettings()
    drift: DriftSettings = DriftSettings()
    web: WebSettings = WebSettings()
    log: LogSettings = LogSettings()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", self.name):
            raise ConfigError(
                f"the name {self.name!r} is not a valid Kafka topic name; use up to 200 letters, digits, . _ and -"
            )
        if self.events_topic is not None and not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", self.events_topic):
            raise ConfigError(
                f"events_topic {self.events_topic!r} is not a valid Kafka topic name; use letters, digits, . _ and -"
            )
        if self.topics.events in self.topics[1:]:
            raise ConfigError(f"the stream itself writes to {self.events_topic}; choose another name")
        if self.mode is None:
            default_mode = "table" if self.records.format == "debezium" else "events"
            force_setattr(self, "mode", default_mode)
        if self.records.format == "debezium" and self.mode != "table":
            raise ConfigError(
                "Debezium can deliver a change twice, which only table mode ignores; leave mode out"
            )
        self._validate_window()
        self._validate_extra_fields()
        if self.changelog and self.mode != "table":
            raise ConfigError('only mode = "table" has a changelog; set it, or leave changelog out')
        if self.drift.baseline and self.key_by:
            raise ConfigError("[drift] compares one clustering; with key_by, run `streamproc drift` instead")
        if self.labels_at_once and not self.labels:
            raise ConfigError("labels_at_once has no effect without labels = true; set both or neither")
        points = self.points
        solver_options.validate_options(self.clustering, points.dim, points.group is not None)
        if self.records.id in ("op", "old", points.vector or "point", points.weight, *(points.columns or ())):
            raise ConfigError(f"{self.records.id!r} has another meaning in an event and cannot be the id")
        if self.records.id_from != "either" and self.mode != "table":
            raise ConfigError('only mode = "table" reads keys; set it, or leave id_from out')
        force_setattr(self, "schema_registry", _flatten_properties(self.schema_registry))
        if self.schema_registry and "url" not in self.schema_registry:
            raise ConfigError('[schema_registry] needs its address, like url = "http://127.0.0.1:8081"')
        if self.schema_registry and self.records.protobuf_descriptor:
            raise ConfigError(
                "[schema_registry] and protobuf_descriptor both supply the schema; set only one"
            )
        if self.points.project and self.points.columns and self.records.format == "debezium":
            raise ConfigError(
                "Debezium may leave single columns out, which project cannot follow; use `vector`"
            )
        parse_duration(self.checkpoint_every)
        parse_duration(self.stall_after)
        force_setattr(self, "kafka", {"bootstrap.servers": DEFAULT_BROKER} | _flatten_properties(self.kafka))

    def _validate_window(self) -> None:
        if self.mode == "window" and self.window is None:
            raise ConfigError('mode = "window" and a length such as window = "1h" go together; set both')
        if self.window is not None:
            parse_duration(self.window)
            if self.mode == "events":
                raise ConfigError(
                    'a window length and mode = "window" or mode = "table" go together; set both or neither'
                )
        if self.mode == "window" and self.records.delete_when:
            raise ConfigError('mode = "window" has no deletions; for delete_when, set mode = "table"')
        if self.window is None and self.records.timestamp is not None:
            raise ConfigError('timestamp needs a window; set window = "15m" and mode = "window" or "table"')

    def _validate_extra_fields(self) -> None:
        points = self.points
        reserved = {"old"} if points.columns else {"old", points.vector or "point"}
        if name := next((name for name in self.extra_fields if name in reserved), None):
            raise ConfigError(f"{name!r} holds a point, so key_by, timestamp and rules cannot read it")
        if self.key_by in ("op", points.weight or "op", *(points.columns or ())):
            raise ConfigError(f"{self.key_by!r} has another meaning in an event and cannot be key_by")

    def __repr__(self) -> str:
        # The default would print the passwords in `kafka`.
        return f"Config(name={self.name!r}, points={self.points!r}, ...)"

    @property
    def topics(self) -> TopicNames:
        topics = TopicNames(*(f"{self.name}.{role}" for role in TopicNames._fields))
        return topics._replace(events=self.events_topic or topics.events)

    @property
    def worker_group_id(self) -> str:
        return str(self.kafka.get("group.id", f"{self.name}.workers"))

    @property
    def labeller_group_id(self) -> str:
        return f"{self.kafka.get('group.id', self.name)}.labellers"

    @property
    def checkpoint_seconds(self) -> float:
        return parse_duration(self.checkpoint_every)

    @property
    def mode_traits(self) -> ModeTraits:
        traits = MODE_TRAITS[self.mode or "events"]
        uses_event_time = bool(self.window) and (traits.requires_ids or self.records.timestamp is not None)
        if uses_event_time or self.key_by:
            return dataclasses.replace(traits, uses_event_time=uses_event_time, is_keyed=bool(self.key_by))
        return traits

    @property
    def extra_fields(self) -> tuple[str, ...]:
        """The distinct fields that `key_by`, `timestamp`, `where` and `delete_when` read."""
        paths = (self.key_by, self.records.timestamp, *self.records.where, *self.records.delete_when)
        return tuple(dict.fromkeys(filter(None, paths)))

    @property
    def window_seconds(self) -> float:
        """The length of the window, or 0.0 without one."""
        return parse_duration(self.window) if self.window else 0.0

    def get_sketch_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `sketches.Sketch`."""
        return self.points.get_sketch_options()

    def get_frame_options(self, is_filtered: bool = False) -> dict[str, Any]:
        """Return the keyword arguments with which `build_sketch` gives a sketch that this stream can import.

        Raises:
            ConfigError: The stream has rules, and `is_filtered` does not confirm that the frame obeys them.
        """
        if self.records.has_rules and not is_filtered:
            raise ConfigError(
                "build_sketch does not apply where and delete_when; apply them to the frame, and pass is_filtered=True"
            )
        points = self.points
        coordinates = {"columns": points.columns} if points.columns else {"vector": points.vector or "point"}
        roles = {"id": self.records.id, "weight": points.weight, "group": points.group, "key_by": self.key_by}
        return self.get_sketch_options() | coordinates | roles | {"fill": points.fill}

    def compute_fingerprint(self) -> str:
        """Return a hash of the settings that determine how records are interpreted and stored.

        Default values are omitted, so that adding a setting does not invalidate existing checkpoints.
        The window length is omitted because it may change between runs.
        """
        return self._hash_settings(self.points)

    def compute_record_fingerprint(self) -> str:
        """Return a hash like `compute_fingerprint`, without the settings that affect only the sketch."""
        points = msgspec.to_builtins(self.points)
        # A table stores projected points, which also depend on the other settings.
        omitted = ("max_k", "compact") if self.points.project else _SKETCH_ONLY_SETTINGS
        return self._hash_settings({name: points[name] for name in points.keys() - omitted})

    def _hash_settings(self, points: object) -> str:
        hashed_settings: dict[str, Any] = {"mode": self.mode, "points": points}
        records = msgspec.to_builtins(self.records)
        records.pop("protobuf_descriptor", None)
        if records:
            hashed_settings["records"] = records
        if self.key_by is not None:
            hashed_settings["key_by"] = self.key_by
        if self.mode == "table" and self.window is not None:
            hashed_settings["has_window"] = True
        if self.schema_registry:
            hashed_settings["schema_registry"] = True
        return hashlib.sha256(msgspec.json.encode(hashed_settings, order="sorted")).hexdigest()[:32]


def _flatten_properties(properties: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Key the properties by dotted name. TOML parses an unquoted `bootstrap.servers` as nested tables."""
    flat: dict[str, Any] = {}
    for key, value in properties.items():
        if isinstance(value, dict):
            flat |= _flatten_properties(value, f"{prefix}{key}.")
        else:
            name = _KAFKA_ALIASES.get(prefix + key, prefix + key)
            flat[name] = ",".join(map(str, value)) if isinstance(value, list) else value
    return flat


def _order_geographic_columns(config: Config) -> Config:
    """Reorder haversine `columns` named latitude, longitude, and every setting that is indexed like them."""
    points = config.points
    if points.metric != "haversine" or not is_latitude_first(points.columns or ()):
        return config
    reversed_settings = {
        name: values[::-1] for name in ("columns", "fill", "origin") if (values := getattr(points, name))
    }
    reversed_sites = {
        name: tuple(site[::-1] for site in sites)
        for name in SITE_FIELDS
        if (sites := getattr(config.clustering, name))
    }
    return replace(
        config,
        points=replace(points, latitude_first=True, **reversed_settings),
        clustering=replace(config.clustering, **reversed_sites),
    )


def make_config(settings: dict[str, Any], source: str = "settings") -> Config:
    """Validate settings and return the configuration.

    Args:
        settings: A dictionary with the structure of the TOML file.
        source: The origin of the settings, for error messages.

    Raises:
        ConfigError: A setting is unknown, missing or invalid.
    """
    try:
        return _order_geographic_columns(msgspec.convert(settings, Config))
    except msgspec.ValidationError as error:
        cause = str(error).replace("Object contains unknown field", "unknown setting")
        cause = cause.replace("Object missing required field", "missing setting").replace("`$.", "`")
        raise ConfigError(f"{source}: {cause}") from None


def load_config(path: str | Path | None = None) -> Config:
    """Read a TOML file, apply the environment's overrides and return the configuration.

    Args:
        path: The file, by default streamproc.toml. The default file is optional if STREAMPROC_NAME is set.

    Raises:
        ConfigError: The file cannot be read, or a setting is unknown, missing or invalid.
    """
    settings: dict[str, Any]
    if path is None and os.environ.get("STREAMPROC_NAME") and not Path(DEFAULT_FILE).exists():
        settings, sources = {"points": {}}, []
    else:
        settings, sources = _read_toml(path or DEFAULT_FILE), [str(path or DEFAULT_FILE)]
    return make_config(settings, ", ".join([*sources, *apply_environment(settings)]))


def apply_environment(settings: dict[str, Any]) -> list[str]:
    """Apply the environment's overrides to `settings` in place, and return the names of those variables."""
    overrides = environment.read_overrides(Config, os.environ)
    for name in ("kafka", "schema_registry"):
        if isinstance(settings.get(name), dict):
            settings[name] = _flatten_properties(settings[name])
    for (*tables, key), value in overrides.values():
        table: Any = settings.setdefault(tables[0], {}) if tables else settings
        if isinstance(table, dict):  # make_config rejects any other type
            table[_KAFKA_ALIASES.get(key, key)] = value
    return list(overrides)


def _read_toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ConfigError(
            f"{path} does not exist; write it with `streamproc init NAME --sample FILE`, pass --config, "
            "or set STREAMPROC_NAME and STREAMPROC_POINTS_DIM"
        ) from None
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path} cannot be read as TOML: {error}") from None
