import json
import subprocess
import sys

import pytest


@pytest.mark.kafka
def test_status_with_and_without_a_worker(stream):
    assert "does not exist" in stream.run_command("status", code=1)
    stream.write_config(shards=2)
    stream.start()
    stream.wait_for_clustering(stream.send_event_round())
    running = json.loads(stream.run_command("status", "--json"))
    assert running["workers"] == 1
    assert all(shard["owner"] for shard in running["shards"])
    assert running["clustering"]["points"] == 400
    assert stream.stop() == 0

    stream.send_event_round()
    stopped = json.loads(stream.run_command("status", "--json"))
    assert (stopped["workers"], stopped["problems"]) == (0, [])
    summaries = [
        (each["owner"], each["partitions"], each["lag"], each["rejected"]) for each in stopped["shards"]
    ]
    assert summaries == [(None, [0, 2], 251, 1), (None, [1, 3], 250, 0)]
    assert all(0 <= each["checkpoint_age_seconds"] < 120 for each in stopped["shards"])
    assert "400 points" in stream.run_command("status")


def test_status_loads_no_numba():
    script = "import sys; from streamproc.cli import admin_commands, stream_commands\n"
    script += "sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
