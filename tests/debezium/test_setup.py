"""The connector settings and SQL that `init --debezium` writes. test_crashes.py runs them."""

import json
import re
from pathlib import Path

import pytest

from streamproc.config import make_config
from streamproc.pipeline.decoders.debezium_setup import build_setup_files


@pytest.mark.parametrize(
    ("topic", "prefix", "schema", "table"),
    [
        ("eu.shop.sales.Order-Lines", "eu.shop", "sales", "Order-Lines"),
        ("orders", "PREFIX", "SCHEMA", "TABLE"),
    ],
)
def test_setup_names_the_table_of_the_topic(topic, prefix, schema, table):
    settings = {
        "name": "My-Shop",
        "events_topic": topic,
        "points": {"dim": 2},
        "records": {"format": "debezium"},
    }
    files = build_setup_files(make_config(settings), Path("conf/streamproc.toml"))
    assert f'ALTER TABLE "{schema}"."{table}" REPLICA IDENTITY FULL;' in files[Path("conf/My-Shop.sql")]
    connector = json.loads(files[Path("conf/My-Shop.connector.json")])["config"]
    assert connector["topic.prefix"] == prefix and connector["slot.name"] == "streamproc_my_shop"
    assert re.fullmatch(connector["table.include.list"], f"{schema}.{table}")
    assert not re.fullmatch(connector["table.include.list"], f"{schema}_{table}")
