"""The peers, as a script that imports nothing of streamproc: peers.py quix|faust|consume BROKER TOPIC SECONDS.

Prints the records a second, counted from the first record that the peer handled.
"""

import os
import sys
import time
from collections.abc import AsyncIterable

CLOCK_CHECK_INTERVAL = 256  # records


class Stopwatch:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._count, self._start = seconds, 0, 0.0

    def count_record(self) -> None:
        if not self._count:
            self._start = time.perf_counter()
        elif (
            not self._count % CLOCK_CHECK_INTERVAL
            and (elapsed := time.perf_counter() - self._start) >= self._seconds
        ):
            os.write(1, f"\n{self._count / elapsed}\n".encode())  # Faust redirects sys.stdout
            os._exit(0)
        self._count += 1


def run_quix(broker: str, topic: str, stopwatch: Stopwatch) -> None:
    from quixstreams import Application
    from river.cluster import STREAMKMeans

    model = STREAMKMeans(chunk_size=1000, n_clusters=20, seed=0)

    def learn_event(event: dict) -> None:
        model.learn_one(event["pickup"] if "pickup" in event else dict(enumerate(event["point"])))
        stopwatch.count_record()

    app = Application(
        broker,
        consumer_group=f"quix-{topic}",
        auto_offset_reset="earliest",
        auto_create_topics=False,
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
        loglevel="ERROR",
    )
    app.dataframe(app.topic(topic, value_deserializer="json")).update(learn_event)
    app.run()


def run_plain_faust(broker: str, topic: str, stopwatch: Stopwatch) -> None:
    import faust

    app = faust.App(
        f"faust-{topic}", broker=f"kafka://{broker}", web_enabled=False, topic_disable_leader=True
    )

    @app.agent(app.topic(topic, value_serializer="json"))
    async def read(events: AsyncIterable[dict]) -> None:
        async for _ in events:
            stopwatch.count_record()

    faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()


def run_consume_loop(broker: str, topic: str) -> None:
    """Read the whole topic as quickly as the client allows, and discard the records unread."""
    from confluent_kafka import Consumer, KafkaError, TopicPartition

    settings = {
        "fetch.queue.backoff.ms": 10,
        "max.partition.fetch.bytes": 4 << 20,
        "enable.partition.eof": True,
    }
    consumer = Consumer({"bootstrap.servers": broker, "group.id": f"consume-{topic}", **settings})
    consumer.assign([TopicPartition(topic, 0, 0)])
    consumer.consume(1)
    count, start = 0, time.perf_counter()
    while True:
        count += len(messages := consumer.consume(4096, 0.01))
        if messages and (error := messages[-1].error()) and error.code() == KafkaError._PARTITION_EOF:
            return print(count / (time.perf_counter() - start))


if __name__ == "__main__":
    peer, broker, topic, seconds = sys.argv[1:]
    if peer == "consume":
        run_consume_loop(broker, topic)
    else:
        {"quix": run_quix, "faust": run_plain_faust}[peer](broker, topic, Stopwatch(float(seconds)))
