"""Events from Kafka's own Java producer, whose compression framing and transactions are the reference."""

import subprocess
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest

from streamproc.client import Client
from streamproc.config import load_config
from tests.worker.harness import encode_events, generate_blobs
from tests.worker.java import find_kafka_jars
from tests.worker.test_worker import build_offline_sketch, encode_arrow_frame, load_checkpoint

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")


@pytest.mark.kafka
def test_committed_transactions_count_in_every_codec_and_aborted_ones_do_not(stream, tmp_path):
    jars = find_kafka_jars()
    points, ids = generate_blobs(10_000), np.arange(10_000)
    lines, written = [], 0
    for codec, rows in zip(CODECS, np.split(ids, len(CODECS)), strict=True):
        json_rows, frame_rows, deleted_rows = rows[:1000], rows[1000:], rows[::4]
        committed = [
            *encode_events("insert", points[json_rows], json_rows),
            encode_arrow_frame("insert", points[frame_rows], frame_rows),
            *encode_events("delete", points[deleted_rows], deleted_rows),
        ]
        aborted = [b"not json", *encode_events("delete", points[rows[:100]], rows[:100])]
        for outcome, values in (("commit", committed), ("abort", aborted)):
            lines.append(" ".join([codec, outcome, *(b64encode(value).decode() for value in values)]))
            written += len(values)
    script = tmp_path / "transactions.txt"
    script.write_text("\n".join(lines))

    stream.start()
    program = Path(__file__).with_name("WriteEvents.java")
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", jars / "*"]
    subprocess.run(
        [*java, program, stream.broker, stream.get_topic("events"), script], check=True, timeout=120
    )

    answer = Client(load_config(stream.config)).query()
    live = ids % 4 != 0
    assert (answer.points, answer.rejected, answer.unmatched_deletes) == (live.sum(), 0, 0)
    assert sum(answer.offsets.values()) > written  # the aborted records and the markers are in the log
    assert stream.stop() == 0
    assert load_checkpoint(stream).sketch == build_offline_sketch(points[live], ids[live]).to_bytes()
