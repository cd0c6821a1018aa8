"""256 topics over a store of embeddings whose documents are replaced and removed. The embeddings are synthetic."""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from confluent_kafka import Consumer, TopicPartition

from streamproc.client import Client

TOPIC_COUNT = 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--documents", type=int, default=100_000)
parser.add_argument("--dim", type=int, default=384)
parser.add_argument("--broker", default="127.0.0.1:9092")
options = parser.parse_args()
os.chdir(tempfile.mkdtemp(prefix="topics-"))
stream = Path.cwd().name  # a new stream for each run

rng = np.random.default_rng(0)
directions = rng.normal(size=(TOPIC_COUNT, options.dim))
true_topics: dict[str, int] = {}  # what the labels should recover


def embed_documents(ids: list[str]) -> np.ndarray:
    """Replace this with your model. Each embedding is one topic's direction plus noise."""
    topics = rng.integers(TOPIC_COUNT, size=len(ids))
    true_topics.update(zip(ids, topics.tolist(), strict=True))
    return (directions[topics] + rng.normal(0, 0.6, (len(ids), options.dim))).astype(np.float32)


def read_labels(topic: str, last_removed: str) -> dict[str, int]:
    """Return each document's latest cluster. A service would keep reading and update its own store."""
    labels: dict[str, int] = {}
    with closing(Consumer({"bootstrap.servers": options.broker, "group.id": f"{stream}.store"})) as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])  # the topic has one partition for each shard
        while worker.poll() is None:
            if (record := consumer.poll(1)) is None or record.error():
                continue
            id_ = record.key().decode()
            if record.value() is not None:
                labels[id_] = json.loads(record.value())["cluster"]
                continue
            labels.pop(id_, None)
            if id_ == last_removed:
                return labels
    raise SystemExit("The worker has stopped")


settings = f"--dim {options.dim} --metric cosine --dtype float32 -k {TOPIC_COUNT} --mode table --labels"
subprocess.run(["streamproc", "init", stream, *settings.split(), "--broker", options.broker], check=True)
ids = [f"doc{number}" for number in range(options.documents)]
replaced, removed = ids[0::10], ids[1::10]

with Client() as client:
    # Labels are not revised, so load all documents first. The first clustering then covers all of them.
    client.upsert(embed_documents(ids), ids)
    worker = subprocess.Popen(["streamproc", "worker"])
    try:
        print(f"{client.query(timeout=600).points:,} documents")
        client.upsert(embed_documents(replaced), replaced)
        client.delete(ids=removed)
        labels = read_labels(client.config.topics.labels, removed[-1])
    finally:
        worker.terminate()
        worker.wait()

rows = [f"{id_},{cluster},{true_topics[id_]}\n" for id_, cluster in labels.items()]
Path("labels.csv").write_text("id,cluster,true_topic\n" + "".join(rows))
counts = np.zeros((TOPIC_COUNT, max(labels.values()) + 1))
np.add.at(counts, ([true_topics[id_] for id_ in labels], list(labels.values())), 1)
print(f"{len(replaced):,} replaced and {len(removed):,} removed; {len(labels):,} have a label")
print(f"{counts.max(axis=0).sum() / len(labels):.1%} are in a cluster that is mostly of their true topic")
print(f"labels.csv is in {Path.cwd()}")
