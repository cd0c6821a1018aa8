"""Imported only by the fork server, so that every worker starts with its modules and kernels loaded."""

import numpy as np

import streamproc.cli.stream_commands
import streamproc.web.api
import streamproc.worker  # noqa: F401
from sketches import SketchTable

with SketchTable(2, max_k=1) as _table:
    _table.upsert([f"id-{row}" for row in range(30_000)], np.random.default_rng(0).normal(size=(30_000, 2)))
    _table.delete(["id-0"])
    (_table.sketch + _table.sketch).cluster(2)
