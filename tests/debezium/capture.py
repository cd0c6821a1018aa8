"""Regenerate the PostgreSQL fixtures from a real Debezium connector: `python -m tests.debezium.capture HOST:PORT`.

It needs an empty Kafka broker, and on the PATH a PostgreSQL that has pgvector and PostGIS.
"""

import json
import sys
import tempfile
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition

from examples.debezium import services

FIXTURES = Path(__file__).parent / "fixtures"
POSTGRES = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "plugin.name": "pgoutput",
    "skipped.operations": "none",
}
ROUTER = {
    "transforms": "route",
    "transforms.route.type": "io.debezium.transforms.ByLogicalTableRouter",
    "transforms.route.topic.regex": r"(.*)\.stores_.*",
    "transforms.route.topic.replacement": "$1.stores",
}
BARE = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}
BARE |= {"value.converter.replace.null.with.default": "false"}
BARE |= dict.fromkeys(["key.converter", "value.converter"], "org.apache.kafka.connect.json.JsonConverter")
UNWRAP = {"transforms": "flat", "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState"}
CONNECTORS = {
    "wrapped": {},
    "bare": BARE | ROUTER,
    "strings": BARE | {"decimal.handling.mode": "string"},
    "flat": UNWRAP | {"transforms.flat.delete.tombstone.handling.mode": "rewrite-with-tombstone"},
    "flat_doubles": BARE | UNWRAP | {"decimal.handling.mode": "double"},
}
TABLES = {"shops": list(CONNECTORS), "visits": ["wrapped", "bare"], "toasted": ["wrapped", "bare", "flat"]}
TABLES |= {
    "whole": ["bare"],
    "vectors": ["bare"],
    "whole_vectors": ["bare"],
    "stores": ["bare"],
    "moved_vectors": ["bare"],
}

SCHEMA_SQL = """
CREATE EXTENSION vector; CREATE EXTENSION postgis;
CREATE TABLE shops (id bigint PRIMARY KEY, x float8 NOT NULL, y real NOT NULL, price numeric(10,2),
    loose numeric, v vector(2), h halfvec(2), geom geometry(Point, 4326), geog geography(Point), spot point,
    pair numeric(6,3)[], doc jsonb, kind text, stock int);
CREATE FUNCTION shop(id bigint, x float8, y real) RETURNS void LANGUAGE sql AS $$
    INSERT INTO shops VALUES (id, x, y, x, y::numeric, ARRAY[x, y], ARRAY[x, y], ST_Point(x, y, 4326),
        ST_Point(x, y), point(x, y), ARRAY[x, y], json_build_object('at', json_build_object('x', x, 'y', y)),
        'kiosk', 3) $$;
SELECT shop(1, 12.34, 5.61), shop(2, -12.34, 0.5);
CREATE TABLE visits (town text, number int, x float8, y float8 DEFAULT 9, PRIMARY KEY (town, number));
CREATE TABLE whole (id int PRIMARY KEY, x float8 NOT NULL, y float8 NOT NULL);
ALTER TABLE whole REPLICA IDENTITY FULL;
CREATE TABLE toasted (id int PRIMARY KEY, n int, ints int[], floats float8[], doc text);
ALTER TABLE toasted ALTER ints SET STORAGE EXTERNAL, ALTER floats SET STORAGE EXTERNAL,
    ALTER doc SET STORAGE EXTERNAL;
CREATE TABLE vectors (id int PRIMARY KEY, n int, v vector(600));
CREATE TABLE whole_vectors (LIKE vectors INCLUDING ALL);
ALTER TABLE whole_vectors REPLICA IDENTITY FULL;
CREATE TABLE moved_vectors (LIKE vectors INCLUDING ALL);
CREATE TABLE stores_east (id int PRIMARY KEY, x float8, y float8);
CREATE TABLE stores_west (LIKE stores_east INCLUDING ALL);
CREATE PUBLICATION dbz_publication FOR ALL TABLES;
"""
CHANGES_SQL = """
SELECT shop(3, 7, 8), shop(9007199254740993, 1, 2);
UPDATE shops SET stock = 4 WHERE id = 1;
DELETE FROM shops WHERE id = 2;
UPDATE shops SET id = 4 WHERE id = 3;
INSERT INTO visits VALUES ('a', 1, 1, 1), ('a', 2, 2, 2), ('b', 1, 3, 3);
DELETE FROM visits WHERE town = 'a' AND number = 2;
UPDATE visits SET y = NULL WHERE town = 'b';
INSERT INTO whole VALUES (1, 1, 1), (2, 0, 0), (3, 3, 3);
UPDATE whole SET x = 5 WHERE id = 1;
DELETE FROM whole WHERE id = 2;
TRUNCATE whole;
INSERT INTO toasted SELECT 1, 0, a, a, to_json(a) FROM array_fill(1234, ARRAY[600]) a;
UPDATE toasted SET n = 1;
UPDATE toasted SET id = 2;
INSERT INTO vectors VALUES (1, 0, array_fill(1, ARRAY[600]));
UPDATE vectors SET n = 1;
INSERT INTO vectors VALUES (2, 0, NULL);
INSERT INTO whole_vectors VALUES (1, 0, array_fill(1, ARRAY[600]));
UPDATE whole_vectors SET n = 1;
UPDATE whole_vectors SET id = 2;
UPDATE whole_vectors SET v = NULL;
INSERT INTO moved_vectors VALUES (1, 0, array_fill(1, ARRAY[600]));
UPDATE moved_vectors SET id = 2;
INSERT INTO stores_east VALUES (1, 1, 1), (2, 2, 2);
INSERT INTO stores_west VALUES (1, 3, 3), (3, 4, 4);
TRUNCATE stores_east;
INSERT INTO stores_east VALUES (2, 5, 5);
"""


def read_records(consumer, topic):
    if topic not in consumer.list_topics().topics:
        return []
    partition = TopicPartition(topic, 0, 0)
    consumer.assign([partition])
    return consumer.consume(consumer.get_watermark_offsets(partition)[1], 10)


def write_fixture(name, messages):
    """Write one JSON line per record: its key, its value and, if it is part of a key change, its headers."""
    with (FIXTURES / f"{name}.jsonl").open("w") as file:
        for message in messages:
            record = [part and json.loads(part) for part in (message.key(), message.value())]
            headers = {
                name: value.decode() for name, value in message.headers() or () if name.endswith("key")
            }
            print(json.dumps([*record, headers] if headers else record, separators=(",", ":")), file=file)


def main(broker):
    consumer = Consumer({"bootstrap.servers": broker, "group.id": "capture", "fetch.wait.max.ms": 10})
    with tempfile.TemporaryDirectory() as directory, services.run_postgres(Path(directory)) as database:
        database.execute_sql(SCHEMA_SQL)
        common = POSTGRES | database.get_login_settings()
        connectors = [
            common | {"name": name, "topic.prefix": name, "slot.name": name} | settings
            for name, settings in CONNECTORS.items()
        ]
        with services.start_connect(Path(directory), broker, *connectors) as connect:

            def wait_for_table(table):
                topics = {f"{name}.public.{table}" for name in CONNECTORS}
                connect.wait_until(table, lambda: topics <= consumer.list_topics().topics.keys())

            wait_for_table("shops")
            database.execute_sql(
                f"{CHANGES_SQL} CREATE TABLE done AS SELECT 1 AS id; INSERT INTO done VALUES (2);"
            )
            wait_for_table("done")
    for table, names in TABLES.items():
        for name in names:
            write_fixture(f"{table}-{name}", read_records(consumer, f"{name}.public.{table}"))


if __name__ == "__main__":
    main(sys.argv[1])
