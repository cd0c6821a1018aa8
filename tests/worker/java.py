"""For tests that need Java itself, whichever broker the others use."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.worker.broker import LOCAL_KAFKA


def require_java():
    if not (shutil.which("java") and shutil.which("mvn")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Java and Maven")


def find_kafka_jars():
    require_java()
    return Path(subprocess.check_output([LOCAL_KAFKA, "--jars"], text=True).strip())
