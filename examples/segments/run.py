"""Customer segments that follow a PostgreSQL table, as customers change and are erased. The customers are made up."""

import argparse
import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from examples.debezium import services
from streamproc.client import Client
from streamproc.protocol import encode

# Four kinds of customer. The email address includes the kind, so that the segments can be verified.
CREATE_TABLE = """
CREATE TABLE customers (customer_id bigint PRIMARY KEY, email text, idle_days int, orders int, spend numeric(10, 2));
SELECT setseed(0);
INSERT INTO customers
SELECT n, 'c' || n || '@kind' || kind || '.example', idle * (0.5 + random()), orders * (0.7 + 0.6 * random()),
       spend * (0.7 + 0.6 * random())
FROM generate_series(1, {customers}) n
JOIN (VALUES (0, 10, 40, 900), (1, 30, 10, 3000), (2, 20, 3, 100), (3, 300, 2, 80)) kinds (kind, idle, orders, spend)
ON kind = n % 4;
"""
CHANGES = """
UPDATE customers SET idle_days = idle_days + 1, spend = spend + 5 WHERE customer_id % 7 = 0;
DELETE FROM customers WHERE customer_id % 11 = 0;
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--customers", type=int, default=100_000)
parser.add_argument("--broker", default="127.0.0.1:9092")
options = parser.parse_args()
output_directory = Path(tempfile.mkdtemp(prefix="segments-"))
stream = output_directory.name  # a new one for each run
os.chdir(output_directory)


def run_streamproc(command: str) -> None:
    subprocess.run(["streamproc", *command.split()], check=True)


def save_table() -> None:
    Path("customers.csv").write_text(database.execute_sql("COPY customers TO STDOUT CSV HEADER"))


def wait_for_connector() -> None:
    """Wait until a query covers every row. Changes reach Kafka shortly after they are committed."""
    row_count = int(database.execute_sql("SELECT count(*) FROM customers"))
    connect.wait_until(f"{row_count:,} customers", lambda: client.query().points == row_count)


with ExitStack() as stack:
    server_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    database = stack.enter_context(services.run_postgres(server_directory))
    database.execute_sql(CREATE_TABLE.format(customers=options.customers))

    # Days, orders and spend have different ranges, so a sample gives each column its scale.
    save_table()
    source = f"--debezium {stream}.public.customers --broker {options.broker}"
    run_streamproc(f"init {stream} --sample customers.csv --id customer_id -k 4 {source}")
    client = stack.enter_context(Client())
    client.create_missing_topics()
    stack.enter_context(
        services.Service(["streamproc", "worker"], output_directory / "worker.log", signal.SIGTERM)
    )
    connector = database.prepare_connector(output_directory, stream)
    connect = stack.enter_context(services.start_connect(server_directory, options.broker, connector))
    wait_for_connector()
    run_streamproc("query")

    print("Some customers change, and one in eleven asks to be erased", flush=True)
    database.execute_sql(CHANGES)
    wait_for_connector()
    run_streamproc("query")
    Path("segments.json").write_bytes(encode(client.query()))
    save_table()
    run_streamproc("assign customers.csv --id customer_id --clustering segments.json --output segments.csv")

print(f"customers.csv and segments.csv are in {output_directory}")
