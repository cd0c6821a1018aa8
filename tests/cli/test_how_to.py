"""The commands in docs/how-to/cluster-a-file.md, and the events in docs/tutorial.md."""

import csv
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from streamproc.batches import RecordBatch
from streamproc.config import load_config
from streamproc.pipeline.decoders.dispatch import create_decoder

PAGE = Path(__file__).parents[2] / "docs/how-to/cluster-a-file.md"
TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def test_commands_give_the_documented_results(tmp_path):
    script = "\n".join(re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "3,000 points, k-median with k = 3" in process.stdout and "km" in process.stdout
    with (tmp_path / "labels.csv").open() as file:
        assert list(Counter(row["cluster"] for row in csv.DictReader(file)).values()) == [1000] * 3
    remaining = json.loads((tmp_path / "remaining.json").read_text())
    centers = sorted(cluster["center"] for cluster in remaining["clusters"])
    assert remaining["points"] == 2000 and np.allclose(centers, [[9.99, 53.55], [11.58, 48.14]], atol=0.03)


def test_tutorial_events_are_valid_for_the_tutorial_stream(run):
    text = TUTORIAL.read_text()
    header = re.search(r"header='(.*?)'", text)[1]
    Path("orders.csv").write_text(f"{header}\n0.1,0.7\n0.4,0.2\n")
    run(re.search(r"^streamproc (init .*)", text, re.MULTILINE)[1])
    values = re.search(r"^```json\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1].encode().splitlines()
    decoder = create_decoder(load_config("streamproc.toml"))
    parts, rejects = decoder.decode_batch(RecordBatch(values, [None] * len(values)))
    assert not rejects and sum(len(part.events) for part in parts) == 2
