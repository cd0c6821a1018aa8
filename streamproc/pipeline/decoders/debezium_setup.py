"""The connector settings and SQL under which Debezium's records describe a PostgreSQL table completely.

With Debezium's defaults, a TRUNCATE leaves no record, a NULL arrives as its column's default, and a large value
is omitted from updates that do not change it. No reader of the topic can recover from those.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from streamproc.config import Config

_JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
_MAX_SLOT_NAME_LENGTH = 63


class SourceTable(NamedTuple):
    """The parts of a Debezium topic's name, PREFIX.SCHEMA.TABLE."""

    topic_prefix: str
    schema: str
    table: str


def _parse_topic_name(topic: str) -> SourceTable | None:
    """Return the table that Debezium writes to `topic` by default, or None if the name has another form."""
    parts = topic.rsplit(".", 2)
    return SourceTable(*parts) if len(parts) == 3 and all(parts) else None


def build_record_settings() -> dict[str, str]:
    """Return the connector settings that make the records complete. They do not depend on the table."""
    return {
        "skipped.operations": "none",
        # A converter's settings apply only if the connector also names the converter.
        "key.converter": _JSON_CONVERTER,
        "key.converter.schemas.enable": "false",
        "value.converter": _JSON_CONVERTER,
        "value.converter.replace.null.with.default": "false",
        # Text keeps a numeric key exact, and the schema tells that text from a base64 decimal.
        "decimal.handling.mode": "string",
        "value.converter.schemas.enable": "true",
    }


def build_connector(config: Config) -> dict[str, str]:
    """Return the PostgreSQL connector's settings for the stream `config`. The login has placeholders."""
    source = _get_source_table(config)
    slot_name = re.sub("[^a-z0-9]", "_", f"streamproc_{config.name}".lower())[:_MAX_SLOT_NAME_LENGTH]
    return {
        "name": f"streamproc-{config.name}",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": "HOST",
        "database.port": "5432",
        "database.dbname": "DATABASE",
        "database.user": "USER",
        "database.password": "PASSWORD",
        "plugin.name": "pgoutput",
        "slot.name": slot_name,
        "publication.name": slot_name,
        "publication.autocreate.mode": "filtered",
        "topic.prefix": source.topic_prefix,
        "table.include.list": re.escape(f"{source.schema}.{source.table}"),
        **build_record_settings(),
        # A truncation has no key, so a compacted topic refuses it, and only one partition orders it.
        "topic.creation.default.partitions": str(config.shards),
        "topic.creation.default.replication.factor": "-1",
        "topic.creation.default.cleanup.policy": "delete",
        "topic.creation.default.retention.ms": "-1",
    }


def build_sql(config: Config) -> str:
    """Return the statement that makes PostgreSQL log whole rows for the table of the stream `config`."""
    source = _get_source_table(config)
    # A topic name has only letters, digits, ".", "_" and "-", so quoting needs no escapes.
    return (
        "-- Log whole rows, so that an update or a change of key carries the large values that it does not change.\n"
        f'ALTER TABLE "{source.schema}"."{source.table}" REPLICA IDENTITY FULL;\n'
    )


def build_setup_files(config: Config, config_path: Path) -> dict[Path, str]:
    """Return the text of the SQL file and of the connector file, by their paths beside `config_path`."""
    connector = build_connector(config)
    request = {"name": connector.pop("name"), "config": connector}
    return {
        config_path.with_name(f"{config.name}.sql"): build_sql(config),
        config_path.with_name(f"{config.name}.connector.json"): json.dumps(request, indent=2) + "\n",
    }


def describe_setup(files: dict[Path, str]) -> str:
    """Return the instructions for using the result of `build_setup_files`."""
    sql_path, connector_path = files
    return (
        f"Wrote {sql_path} and {connector_path}, for PostgreSQL. Replace the upper-case placeholders, "
        "run the first in the database, and POST the second to Kafka Connect's /connectors."
    )


def _get_source_table(config: Config) -> SourceTable:
    return _parse_topic_name(config.topics.events) or SourceTable("PREFIX", "SCHEMA", "TABLE")
