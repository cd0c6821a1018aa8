"""Provisional settings must not change a result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from streamproc.files import blocks

X = np.random.default_rng(0).normal(size=(3000, 2))
ROWS = "op,id,a,b\n" + "".join(f",{i},{a},{b}\n" for i, (a, b) in enumerate(X))
FLOAT32_ROWS = "op,id,a,b\n" + "".join(f",{i},{a},{b}\n" for i, (a, b) in enumerate(X.astype("f4").tolist()))


@pytest.mark.parametrize("file", ["in.csv", "-"])
@pytest.mark.parametrize(
    ("content", "status"),
    [
        pytest.param(ROWS + ",7,,1\n", 0, id="settings confirmed"),
        pytest.param(ROWS + ",7,,1\n,8,1e6,0\n", 0, id="a late scale"),
        pytest.param(ROWS + "delete,7,,\n", 0, id="a late deletion by id"),
        pytest.param(FLOAT32_ROWS + ",7,0.1234567890123,0\n", 0, id="a late float64"),
        pytest.param(ROWS + ",7,word,1\n" + ROWS[10:], 1, id="a late word"),
        pytest.param(ROWS + ",7,inf,1\n", 1, id="a late infinity"),
    ],
)
def test_many_batches_give_the_result_of_one(run, monkeypatch, file, content, status):
    Path("in.csv").write_text(content)

    def compute_result():
        result = run(f"cluster {file} --k 2", stdin=content, status=status)
        return result.stdout, result.stderr

    expected = compute_result()
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16_384)
    assert compute_result() == expected


def test_command_does_not_import_pandas(tmp_path):
    (tmp_path / "in.csv").write_text(ROWS + "delete,7,,\n")
    command = [sys.executable, "-X", "importtime", "-m", "streamproc", "cluster", tmp_path / "in.csv"]
    process = subprocess.run(
        [*command, "--plot", tmp_path / "a.png"], capture_output=True, text=True, check=True
    )
    assert "2,999 points" in process.stdout
    assert "pandas.core" not in process.stderr
