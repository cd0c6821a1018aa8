"""A worker on a real broker, reading a topic to which two database tables are routed."""

from contextlib import closing

import pytest
from confluent_kafka import Producer

from tests.debezium.helpers import build_records
from tests.worker.harness import Stream


@pytest.mark.kafka
def test_truncating_one_table_keeps_the_points_and_labels_of_the_other(broker, tmp_path):
    producer, labelled_ids = Producer({"bootstrap.servers": broker}), set()

    def send_changes(table, op, ids):
        source = {"db": "shop", "table": table}
        rows = [(row_id and {"id": row_id}, row_id and {"x": row_id, "y": 0}) for row_id in ids]
        records = build_records([(key, {"op": op, "after": row, "source": source}) for key, row in rows])
        for key, value in zip(records.keys, records.values, strict=True):
            producer.produce(stream.get_topic("events"), value, key)
        assert not producer.flush(30)

    def has_labels_for(ids):
        for record in stream.read("labels"):
            (labelled_ids.add if record.value else labelled_ids.discard)(int(record.key))
        return labelled_ids == set(ids)

    with closing(Stream(broker, tmp_path)) as stream:
        stream.write_config(
            points='columns = ["x", "y"]\n[records]\nformat = "debezium"', top="labels = true"
        )
        stream.start()
        send_changes("east", "c", range(1, 101))
        send_changes("west", "c", range(101, 1001))
        assert stream.wait_for_clustering({"0": 1000})["points"] == 1000
        stream.wait_until(lambda: has_labels_for(range(1, 1001)))
        send_changes("east", "t", [None])
        assert stream.wait_for_clustering({"0": 1001})["points"] == 900
        stream.wait_until(lambda: has_labels_for(range(101, 1001)))
