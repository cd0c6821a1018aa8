"""Keyed clusterings, queries and labels from a worker process on a real broker."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import pytest
from click.testing import CliRunner

from streamproc.cli.stream_commands import produce_file, query_stream, tail_clusterings
from streamproc.client import Client
from tests.worker.harness import TIMEOUT_SECONDS, generate_blobs

pytestmark = pytest.mark.kafka

X = generate_blobs(200)
UNUSUAL_KEY = 'São "Paulo" <b>&?=/\n'


def wait_for_counts(stream, client, expected_counts):
    def fetch_matching_records():
        records = client.latest_by_key()
        return {key: record.points for key, record in records.items()} == expected_counts and records

    return stream.wait_until(fetch_matching_records)


def run_command(stream, command, *arguments):
    result = CliRunner().invoke(command, ["--config", str(stream.config), *arguments], catch_exceptions=False)
    return result.stdout


def test_each_key_has_a_sequence_that_survives_a_crash(stream):
    stream.write_config(top='key_by = "city"\nlabels = true\nlabels_at_once = true')
    with Client(stream.config) as client:
        client.insert(X, range(200), keys=["Berlin"] * 100 + [UNUSUAL_KEY] * 60 + [""] * 30 + [17] * 10)
        stream.start()
        first = wait_for_counts(stream, client, {"Berlin": 100, UNUSUAL_KEY: 60, "": 30, "17": 10})
        labels = {}
        stream.wait_until(
            lambda: (
                labels.update({r.key: json.loads(r.value) for r in stream.read("labels")})
                or len(labels) == 200
            )
        )
        assert (labels[b"100"]["key"], labels[b"199"]["key"]) == (UNUSUAL_KEY, "17")
        assert None not in {label["cluster"] for label in labels.values()}
        assert all(
            record.key.decode() == json.loads(record.value)["key"] for record in stream.read("clusterings")
        )

        stream.stop(signal.SIGKILL)
        client.update(X[190:], range(190, 200), old=X[190:], keys="Berlin", old_keys=17)
        stream.start()
        second = wait_for_counts(stream, client, {"Berlin": 110, UNUSUAL_KEY: 60, "": 30})
        assert (second[""], second[UNUSUAL_KEY]) == (first[""], first[UNUSUAL_KEY])
        assert second["Berlin"].sequence == first["Berlin"].sequence + 1
        assert client.latest("") == first[""] and client.latest(17) is None
        assert [each["points"] for each in stream.read_history("clusterings") if each["key"] == "17"] == [
            10,
            0,
        ]

        with closing(client.subscribe()) as records:
            assert {record.key: record for record in islice(records, 3)} == second
            path = stream.directory / "rows.jsonl"
            path.write_text('{"id": 900, "city": "Oslo", "point": [1, 2]}\n')
            run_command(stream, produce_file, str(path))
            assert next(records).key == "Oslo"
        answer = json.loads(run_command(stream, query_stream, "--key", UNUSUAL_KEY, "-k", "2", "--json"))
        assert (answer["key"], answer["points"], len(answer["clusters"])) == (UNUSUAL_KEY, 60, 2)
        assert (
            json.loads(run_command(stream, tail_clusterings, "--key", "Berlin", "-n", "1", "--json"))[
                "points"
            ]
            == 110
        )
        assert "give a key" in stream.run_query()["error"]
    assert stream.stop() == 0


def test_table_moves_ids_between_keys_and_expires_their_labels(stream):
    top = 'mode = "table"\nkey_by = "city"\nwindow = "1h"\nlabels = true\n[records]\ntimestamp = "ts"'
    stream.write_config(top=top)
    stream.start()
    history = {}

    def read_label_keys():
        """Return, by id, the key of each of its labels, and None for each tombstone."""
        for record in stream.read("labels"):
            history.setdefault(int(record.key), []).append(record.value and json.loads(record.value)["key"])
        return history

    with Client(stream.config) as client:
        now = datetime.now(UTC)
        client.upsert(X[:3], [0, 1, 2], keys="a", timestamps=now - timedelta(minutes=1))
        stream.wait_until(lambda: len(read_label_keys()) == 3)  # the kernels are loaded now
        client.upsert(X[:1], [3], keys="c", timestamps=datetime.now(UTC) - timedelta(seconds=3600 - 8))
        stream.wait_until(lambda: 3 in read_label_keys())
        stream.stop()
        client.upsert(X[:1], [1], keys="b", timestamps=now - timedelta(minutes=2))  # older than its point
        client.upsert(X[:1], [4], keys="b", timestamps=now - timedelta(hours=2))  # past the cutoff
        client.delete(ids=[2], timestamps=now)
        client.upsert(X[:1], [0], keys="b", timestamps=now)
        stream.start()
        records = wait_for_counts(stream, client, {"a": 1, "b": 1})
        assert timedelta(hours=1) <= records["b"].time - records["b"].cutoff < timedelta(minutes=63)
        stream.wait_until(lambda: read_label_keys()[3][-1] is None and history[0][-1] == "b")
    assert history == {0: ["a", "b"], 1: ["a"], 2: ["a", None], 3: ["c", None]}


def test_how_to_commands_give_the_documented_results(stream):
    page = (Path(__file__).parents[2] / "docs/how-to/cluster-each-key.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    connection = f'[kafka]\n"bootstrap.servers" = "{stream.broker}"\n[web]\nport = 0\n'
    stream.config.write_text(blocks["toml"].replace("city-orders", stream.name) + connection)
    stream.start()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell_output, python_output = (
        subprocess.check_output(
            command, cwd=stream.directory, env=environment, text=True, timeout=TIMEOUT_SECONDS
        )
        for command in (["sh", "-ec", blocks["sh"]], [sys.executable, "-c", blocks["python"]])
    )
    assert "Berlin" in shell_output and "Hamburg" in shell_output
    assert python_output.startswith("Berlin 3 ") and python_output.splitlines()[-1].startswith("Hamburg 2 ")
