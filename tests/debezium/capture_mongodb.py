"""Regenerate the MongoDB fixtures from a real connector: `python -m tests.debezium.capture_mongodb HOST:PORT`.

It needs an empty Kafka broker, `mongod` on the PATH, and `pip install pymongo`.
"""

import sys
import tempfile
from pathlib import Path

from confluent_kafka import Consumer

from examples.debezium import services
from tests.debezium.capture import BARE, read_records, write_fixture

CONNECTORS = {"mongo_wrapped": {}, "mongo_bare": BARE}


def build_document(document_id, x, y, **fields):
    from bson import Int64

    location = {"type": "Point", "coordinates": [x, y]}
    return {"_id": document_id, "x": x, "y": y, "location": location, "stock": Int64(3)} | fields


def change_documents(shops):
    from bson import Decimal128, Int64, ObjectId

    shops.insert_many(
        [
            build_document(Int64(2**53 + 1), Int64(3), Decimal128("1200"), kind=ObjectId(bytes(12))),
            build_document(7, 5.0, 6.0, rating=float("nan")),
            build_document("north", 7.0, 8.0),
            build_document(ObjectId(b"\2" * 12), 9.0, 9.0),
        ]
    )
    shops.update_one({"_id": 7}, {"$set": {"y": 6.5, "location.coordinates.1": 6.5}})
    shops.delete_one({"_id": ObjectId(b"\2" * 12)})


def main(broker):
    # pytest imports this module, and the test extra does not include pymongo.
    from bson import ObjectId
    from pymongo import MongoClient

    consumer = Consumer({"bootstrap.servers": broker, "group.id": "capture", "fetch.wait.max.ms": 10})
    port = services.find_free_port()
    with tempfile.TemporaryDirectory() as temporary:
        directory, address = Path(temporary), f"127.0.0.1:{port}"
        command = [
            "mongod",
            "--dbpath",
            directory,
            "--bind_ip",
            "127.0.0.1",
            "--port",
            port,
            "--replSet",
            "rs",
        ]
        with services.Service([*command, "--nounixsocket"], directory / "mongod.log") as server:
            server.wait_for_log_message("Waiting for connections")
            client = MongoClient(address, directConnection=True)
            client.admin.command("replSetInitiate", {"_id": "rs", "members": [{"_id": 0, "host": address}]})
            server.wait_until("a primary", lambda: client.admin.command("hello")["isWritablePrimary"])
            client.shop.shops.insert_one(build_document(ObjectId(b"\1" * 12), 1.5, 2))
            common = {
                "connector.class": "io.debezium.connector.mongodb.MongoDbConnector",
                "mongodb.connection.string": f"mongodb://{address}/?replicaSet=rs",
            }
            connectors = [
                common | {"name": name, "topic.prefix": name} | settings
                for name, settings in CONNECTORS.items()
            ]
            with services.start_connect(directory, broker, *connectors) as connect:

                def wait_for_collection(collection):
                    topics = {f"{name}.shop.{collection}" for name in CONNECTORS}
                    connect.wait_until(collection, lambda: topics <= consumer.list_topics().topics.keys())

                wait_for_collection("shops")
                change_documents(client.shop.shops)
                client.shop.done.insert_one({})
                wait_for_collection("done")
    for name in CONNECTORS:
        write_fixture(f"shops-{name}", read_records(consumer, f"{name}.shop.shops"))


if __name__ == "__main__":
    main(sys.argv[1])
