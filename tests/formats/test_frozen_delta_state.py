"""A frozen state file of format 1, saved at version 0 of the frozen Delta table beside it."""

import shutil
from pathlib import Path

from click.testing import CliRunner

from sketches import Sketch
from streamproc.cli import main


def test_state_of_format_1_is_continued(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "samples/delta-state-1", tmp_path / "sample"))
    command = "cluster table --state state --where status=open --seed 3 --k 1 --save-sketch sketch"
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == 0 and "Read versions 1 to 1" in result.stderr
    expected = Sketch(1, seed=3)
    expected.insert([[0.5], [2.5]], ids=[1, 2])
    assert Sketch.load("sketch") == expected
