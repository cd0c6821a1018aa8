"""The text of the configuration file that `streamproc init` writes."""

import msgspec
import tomlkit
from tomlkit.items import Array, Item, Table

from streamproc import solver_options
from streamproc.config import Config
from streamproc.protocol import SITE_FIELDS

_MODE_COMMENTS = {
    "events": "a deletion carries the point that it removes",
    "table": "each id has one point, and a deletion needs only the id",
    "window": "points are removed by age",
}
_OPTIONAL_SETTINGS = ("window", "key_by", "events_topic", "accept_missing_history", "labels")
_COMMENTS = {
    "name": "the topics are NAME.events, .clusterings, .queries, .answers, .rejected and .state",
    "shards": "how many workers can share the load",
    "key_by": "one clustering for each value of this field",
    "accept_missing_history": "retention has deleted the topic's oldest records",
    "events_topic": "read instead of NAME.events",
    "labels": "each event's cluster goes to NAME.labels",
    "kafka": "standard Kafka property names",
    "points": "fixed once the stream has a checkpoint",
    "scale": "distances are measured after dividing each coordinate by this",
    "fill": "the value of a missing coordinate",
    "origin": "a point near the data",
    "store_ids": "results have text ids; an event whose id has more bytes is rejected",
    "compact": "smaller tables, for wide vectors at large k",
    "latitude_first": "a point given as a list starts with the latitude",
    "clustering": "can change at any restart",
}


def format_config(config: Config, lists_defaults: bool = True) -> str:
    """Return commented TOML that loads as `config`, for the settings that `init` has options for.

    Credentials are never written. With `lists_defaults`, `shards`, `max_k` and `every` always appear.
    """
    points = msgspec.to_builtins(config.points) | ({"max_k": config.points.max_k} if lists_defaults else {})
    if config.points.columns:
        del points["dim"]
    optional = {name: value for name in _OPTIONAL_SETTINGS if (value := getattr(config, name))}
    registry_url = config.schema_registry.get("url")
    settings = {
        "name": config.name,
        **({"shards": config.shards} if lists_defaults or config.shards > 1 else {}),
        "mode": config.mode_traits.name,
        **optional,
        "kafka": {"bootstrap.servers": config.kafka["bootstrap.servers"]},
        "schema_registry": {"url": registry_url} if registry_url and "@" not in registry_url else {},
        "points": points,
        "records": msgspec.to_builtins(config.records),
        "clustering": {
            **({"every": config.clustering.every} if lists_defaults else {}),
            **solver_options.get_solver_arguments(config.clustering),
        },
    }
    document = tomlkit.document()
    comments = _COMMENTS | {"mode": _MODE_COMMENTS[config.mode_traits.name]}
    if config.events_topic:
        comments["name"] = "the prefix of the topics that the workers write, such as NAME.clusterings"
    _add_settings(document, settings, comments)
    return tomlkit.dumps(document)


def _add_settings(
    parent: tomlkit.TOMLDocument | Table, settings: dict[str, object], comments: dict[str, str]
) -> None:
    for name, value in settings.items():
        item: Item
        if isinstance(value, dict) and name in ("where", "delete_when"):
            item = conditions = tomlkit.inline_table()
            conditions.update(value)
        elif isinstance(value, dict):
            if not value:
                continue
            _add_settings(item := tomlkit.table(), value, comments)
        else:
            item = tomlkit.item(value)
            if name in SITE_FIELDS and isinstance(item, Array):
                item.multiline(True)
        if name in comments:
            item.comment(comments[name]).trivia.comment_ws = "  "
        parent.add(name, item)
