"""The cost of a keyed shard's checkpoint after some of its keys have changed, beside that of a full one."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sketches import KeyedSketch
from streamproc.checkpoint import CheckpointHeader, StreamIdentity, encode_checkpoint
from streamproc.pipeline.persistence.directory_store import DirectoryStore
from streamproc.pipeline.persistence.keyed import ChainWriter


class CheckpointCost(NamedTuple):
    """The median wall time of a checkpoint, including its write to a directory and fsync, and its size."""

    seconds: float
    byte_count: float


def measure_checkpoints(
    sketch: KeyedSketch, changed_share: float = 0.01, repeats: int = 5
) -> tuple[CheckpointCost, CheckpointCost]:
    """Return the cost of a full checkpoint of `sketch`, and of the next one after `changed_share` of the keys change.

    Each repeat inserts one point into each of a random set of keys, and so modifies `sketch`.
    """
    rng, keys = np.random.default_rng(0), np.array(sketch.keys())
    full_costs, delta_costs = [], []
    with tempfile.TemporaryDirectory() as directory:
        store = DirectoryStore(Path(directory))
        for repeat in range(repeats):
            writer = ChainWriter(sketch, store)
            full_costs.append(_measure_save(writer, 2 * repeat))
            changed_keys = rng.choice(keys, max(1, round(changed_share * len(keys))), replace=False)
            sketch.insert(rng.normal(size=(len(changed_keys), sketch.dim)), keys=changed_keys)
            delta_costs.append(_measure_save(writer, 2 * repeat + 1))
    full, delta = (
        CheckpointCost(*map(statistics.median, zip(*costs, strict=True)))
        for costs in (full_costs, delta_costs)
    )
    return full, delta


def _measure_save(writer: ChainWriter, offset: int) -> CheckpointCost:
    started_at = time.perf_counter()
    checkpoint = writer.save_checkpoint(CheckpointHeader(StreamIdentity("benchmark"), 0, {0: offset}, 0))
    return CheckpointCost(time.perf_counter() - started_at, len(encode_checkpoint(checkpoint)))
