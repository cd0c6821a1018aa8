import os
import subprocess
import sys

import pytest

SCRIPT = """
from sketches.jit import kernel

@kernel
def one():
    return 1

@kernel
def two():
    return 2

assert one() + two() == 3
"""


@pytest.fixture
def count_notices(tmp_path):
    """Runs a version of a script with two kernels, and counts the notices."""

    def run_script(version=0, **variables):
        (tmp_path / "script.py").write_text(f"{SCRIPT}# {version}")
        environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        command = [sys.executable, tmp_path / "script.py"]
        process = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, check=True
        )
        return process.stderr.count("Compiling kernels")

    return run_script


def test_only_compilation_is_announced_and_old_versions_are_deleted(count_notices, tmp_path):
    assert [count_notices(version) for version in (0, 1, 2, 3, 3)] == [1, 1, 1, 1, 0]
    assert len(list(tmp_path.glob("__pycache__/*.nbi"))) == 2 * 3


def test_fallback_cache_directory_must_be_private(count_notices, tmp_path):
    blocked = tmp_path / "__pycache__"
    blocked.touch()  # unlike permissions, a file at this path also blocks root
    variables = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "TMPDIR": str(tmp_path)}
    assert [count_notices(**variables), count_notices(**variables)] == [1, 0]
    (tmp_path / f"streamproc-kernels-{os.getuid()}").chmod(0o777)
    assert count_notices(**variables) == 1
