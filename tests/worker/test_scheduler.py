"""The checkpoints that a worker writes on request."""

from unittest.mock import Mock

from streamproc.batches import RecordBatch
from streamproc.checkpoint import StreamIdentity
from streamproc.config import make_config
from streamproc.interfaces import ShardBatch
from streamproc.pipeline.modes.events import EventShard
from streamproc.pipeline.modes.restore import load_shard
from streamproc.pipeline.persistence import scheduler as scheduler_module
from streamproc.pipeline.persistence.scheduler import CheckpointRequest, CheckpointScheduler


def test_requested_checkpoint_is_written_once_when_its_offsets_are_reached(monkeypatch):
    monkeypatch.setattr(scheduler_module, "MIN_PAUSE_SECONDS", 0)
    monkeypatch.setattr(scheduler_module, "PAUSE_FACTOR", 0)
    settings = {"name": "s", "shards": 2, "checkpoint_every": "1h", "clustering": {"every": "1h"}}
    config = make_config(settings | {"points": {"dim": 2}})
    shard = EventShard(config, load_shard(config, StreamIdentity(""), 1, None))
    scheduler = CheckpointScheduler(config, Mock(), store := Mock(), Mock(), {})
    scheduler.add_request(CheckpointRequest(1, {0: 99, 1: 5}))  # partition 0 belongs to the other shard
    scheduler.add_request(CheckpointRequest(1, {1: 3}), timeout=1e-9)
    for offset in (4, 5, 6):
        shard.apply_batch(ShardBatch(1, RecordBatch([]), {1: offset}))
        scheduler.save_due_shards({1: shard})
    assert [call.args[0].header.offsets for call in store.save.call_args_list] == [{1: 5}]
