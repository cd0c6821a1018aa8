"""Regenerate the MySQL fixtures from a real connector: `python -m tests.debezium.capture_mysql HOST:PORT`.

It needs an empty Kafka broker, and `mysqld` and `mysql` on the PATH.
"""

import getpass
import subprocess
import sys
import tempfile
from pathlib import Path

from confluent_kafka import Consumer

from examples.debezium import services
from tests.debezium.capture import BARE, read_records, write_fixture

CONNECTORS = {"mysql_wrapped": {}, "mysql_bare": BARE | {"decimal.handling.mode": "double"}}
SCHEMA_SQL = """
CREATE DATABASE shop; USE shop; SET time_zone = '+00:00';
CREATE TABLE done (id INT PRIMARY KEY);
CREATE TABLE orders (
    id BIGINT UNSIGNED PRIMARY KEY, x DECIMAL(9, 2), y DOUBLE,
    location POINT AS (POINT(x, y)) STORED, document JSON AS (JSON_OBJECT('x', x, 'y', y)) STORED,
    status ENUM('created', 'delivered') DEFAULT 'created', is_test BOOLEAN DEFAULT FALSE,
    city VARCHAR(20) DEFAULT 'Ulm',
    local_time DATETIME(6) DEFAULT '2027-01-08 10:00:00.123', zoned_time TIMESTAMP(3) DEFAULT '2027-01-08 10:00:00.123'
);
INSERT INTO orders (id, x, y) VALUES (1, 1.5, 2);
"""
CHANGES_SQL = """
USE shop;
INSERT INTO orders (id, x, y) VALUES (2, -3.25, 4), (3, 5, 6), (4, 7, 8);
UPDATE orders SET y = 4.5, city = 'Bonn', is_test = TRUE WHERE id = 2;
UPDATE orders SET status = 'delivered' WHERE id = 3;
DELETE FROM orders WHERE id = 4;
INSERT INTO done VALUES (1);
"""


def main(broker):
    consumer = Consumer({"bootstrap.servers": broker, "group.id": "capture", "fetch.wait.max.ms": 10})
    port = services.find_free_port()

    def execute_sql(statements):
        client = ["mysql", "--no-defaults", "--host=127.0.0.1", f"--port={port}", "--user=root"]
        subprocess.run(client, input=statements, text=True, check=True)

    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        command = [
            "mysqld",
            "--no-defaults",
            f"--datadir={directory / 'data'}",
            f"--user={getpass.getuser()}",
        ]
        subprocess.run([*command, "--initialize-insecure"], check=True)
        command += [
            "--bind-address=127.0.0.1",
            f"--port={port}",
            f"--socket={directory / 'socket'}",
            "--mysqlx=OFF",
        ]
        with services.Service([*command, "--default-time-zone=+00:00"], directory / "mysqld.log") as server:
            server.wait_for_log_message("ready for connections")
            execute_sql(SCHEMA_SQL)
            common = {
                "connector.class": "io.debezium.connector.mysql.MySqlConnector",
                "database.hostname": "127.0.0.1",
                "database.port": str(port),
                "database.user": "root",
                "database.include.list": "shop",
                "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
            }
            connectors = [
                common | {"name": name, "topic.prefix": name, "database.server.id": str(server_id)} | settings
                for server_id, (name, settings) in enumerate(CONNECTORS.items(), 100)
            ]
            with services.start_connect(directory, broker, *connectors) as connect:

                def wait_for_table(table):
                    topics = {f"{name}.shop.{table}" for name in CONNECTORS}
                    connect.wait_until(table, lambda: topics <= consumer.list_topics().topics.keys())

                wait_for_table("orders")
                execute_sql(CHANGES_SQL)
                wait_for_table("done")
    for name in CONNECTORS:
        write_fixture(f"orders-{name}", read_records(consumer, f"{name}.shop.orders"))


if __name__ == "__main__":
    main(sys.argv[1])
