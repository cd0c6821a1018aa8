"""The methods that count cells, end to end on real Kafka."""

from contextlib import closing

import numpy as np
import pytest

from sketches import Coreset, Sketch
from streamproc.config import load_config
from streamproc.pipeline.persistence.topic_store import TopicStore
from tests.worker.harness import Stream, encode_events, generate_blobs


@pytest.mark.kafka
@pytest.mark.parametrize("method", ["telescoping", "heavy-cells"])
def test_worker_clusters_live_points_across_a_restart(broker, tmp_path, method):
    points, ids, deleted_count = generate_blobs(16_000), np.arange(16_000), 3_000
    with closing(Stream(broker, tmp_path)) as stream:
        stream.write_config(points=f'dim = 2\nmethod = "{method}"')
        stream.start()
        stream.wait_for_clustering(stream.send_records("events", encode_events("insert", points, ids)))
        assert stream.stop() == 0
        stream.start()
        result = stream.wait_for_clustering(
            stream.send_records(
                "events", encode_events("delete", points[:deleted_count], ids[:deleted_count])
            )
        )
        assert stream.stop() == 0
        saved = TopicStore(load_config(stream.config)).load(0)

    offline = Sketch(2, method=method)
    offline.insert(points[deleted_count:], ids[deleted_count:])
    assert saved.sketch == offline.to_bytes()
    live = Coreset(points[deleted_count:])
    assert live.cost([cluster["center"] for cluster in result["clusters"]]) < 1.02 * live.cluster(8).cost
