"""Shards agree on one cutoff, and a shard's state at a cutoff does not depend on when it read its records."""

import json
import time
from collections import defaultdict
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from sketches import KeyedSketch, Sketch
from streamproc.batches import RecordBatch
from streamproc.checkpoint import StreamIdentity, WindowState
from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.interfaces import Expiry, ReadPosition, ShardBatch
from streamproc.pipeline.modes.cutoffs import CutoffCoordinator, PublishedExpiry, find_expiry_lag
from streamproc.pipeline.modes.embedded import open_embedded_shard
from streamproc.pipeline.modes.restore import RestoredShard, load_shard
from streamproc.pipeline.modes.table import TableShard
from streamproc.pipeline.modes.window import WindowShard

START = 1_800_000_000
IDENTITY = StreamIdentity("", window=60)


def build_config(**settings):
    return make_config({"name": "t", "mode": "table", "window": "1m", "points": {"dim": 1}, **settings})


def apply_events(shard, events, reached_at=0.0):
    values = [json.dumps(event).encode() for event in events]
    position = ReadPosition(reached_at, False, reached_at)
    return shard.apply_batch(ShardBatch(0, RecordBatch(values), {0: 1}, position=position))


def test_leader_waits_for_a_cutoff_that_all_peers_have_saved(monkeypatch):
    config = build_config(shards=3, clustering={"every": "5s"})
    with ExitStack() as stack:
        shards = [stack.enter_context(closing(TableShard(config, IDENTITY, n, None))) for n in range(3)]
        coordinators, checkpoints = [CutoffCoordinator(config) for _ in shards], {}

        def run_workers(seconds, peer_numbers, published_cutoff=None):
            """Return the leader's cutoff in seconds after START, or None if it cannot publish."""
            monkeypatch.setattr(time, "time", lambda: START + 60 + seconds)
            for number in peer_numbers:
                coordinators[number].advance_shards({number: shards[number]})
                checkpoints[number] = RestoredShard(shards[number].create_header(), Sketch(1))
            coordinators[0].add_peers(dict(checkpoints))
            coordinators[0].advance_shards({0: shards[0]})
            peers = coordinators[0].select_peers().values()
            if find_expiry_lag(config, shards[:1], peers, PublishedExpiry(published_cutoff)):
                return None
            (cutoff,) = {shard.create_header().cutoff for shard in (shards[0], *peers)}
            return cutoff - START

        assert run_workers(1, [1, 2]) == 0
        assert run_workers(6, [1]) == 0  # with the previous checkpoint of shard 1
        assert run_workers(7, [2]) == 5
        assert run_workers(7, [], published_cutoff=START + 10) is None
        assert run_workers(31, [1], published_cutoff=START + 5) is None
        assert run_workers(51, [1]) is None
        assert shards[0].create_header().cutoff == START + 20  # it keeps expiring while shard 2 is down
        assert run_workers(52, [2]) == 50


@pytest.mark.parametrize(
    ("periods", "latency", "max_pause", "max_delay"),
    [((0.25, 0.25, 0.25), 0, 0.5, 0.5), ((0.25, 1.75, 3.25), 2.5, 10, 12), ((0.5, 5.75, 7.25), 4, 20, 25)],
)
def test_output_continues_while_checkpoints_are_slow(monkeypatch, periods, latency, max_pause, max_delay):
    """Each peer saves once in its period, and the leader sees a checkpoint `latency` seconds later."""
    config = build_config(shards=4, clustering={"every": "250ms"})
    with ExitStack() as stack:
        shards = [stack.enter_context(closing(TableShard(config, IDENTITY, n, None))) for n in range(4)]
        coordinators, sketch = [CutoffCoordinator(config) for _ in shards], Sketch(1)
        in_transit, checkpoints, published = defaultdict(dict), {}, {}
        for seconds in np.arange(0, 150, 0.25).tolist():
            monkeypatch.setattr(time, "time", lambda seconds=seconds: START + 60 + seconds)
            for shard, period in zip(shards[1:], periods, strict=True):
                coordinators[shard.number].advance_shards({shard.number: shard})
                if seconds % period == 0:
                    shard.saved_header = shard.create_header()
                    in_transit[seconds + latency][shard.number] = RestoredShard(shard.saved_header, sketch)
            checkpoints |= in_transit[seconds]
            coordinators[0].add_peers(dict(checkpoints))
            coordinators[0].advance_shards({0: shards[0]})
            peers, last = coordinators[0].select_peers().values(), max(published.values(), default=None)
            if len(peers) == 3 and not find_expiry_lag(config, shards[:1], peers, PublishedExpiry(last)):
                (published[seconds],) = {shard.create_header().cutoff for shard in (shards[0], *peers)}
    assert np.diff([0, *published, 150]).max() <= max_pause
    assert max(START + seconds - cutoff for seconds, cutoff in published.items()) <= max_delay


def test_cutoff_waits_for_an_index_free_window(monkeypatch):
    config, requested_cutoffs = build_config(mode="window"), []
    shard = WindowShard(config, load_shard(config, IDENTITY, 0, None), requested_cutoffs.append)
    coordinator = CutoffCoordinator(config)
    for seconds in (0, 0.3, 0.6, 0.8):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: START + 60 + seconds)
        if seconds == 0.6:
            expiry = Expiry(RecordBatch([]), WindowState({}, None), 1000 * START)
            shard.apply_batch(ShardBatch(0, RecordBatch([]), {}, expiry=expiry))
        coordinator.advance_shards({0: shard})
    assert [cutoff_ms - 1000 * START for cutoff_ms in requested_cutoffs] == [0, 0, 0, 750]


@pytest.mark.parametrize(("mode", "live_rows"), [("table", [1, 4]), ("window", [1, 2, 4])])
def test_keyed_rows_expire_by_their_latest_timestamp(mode, live_rows):
    config = build_config(mode=mode, key_by="city", records={"timestamp": "ts"}, points={"columns": ["x"]})
    ids, cities = np.array([1, 2, 3, 4, 3]), np.array(["a", "a", "a", "too long" * 200, "b"])
    rows = pa.table({"id": ids, "x": ids * 1.0, "city": cities, "ts": START + np.array([10, 11, 20, 30, 70])})
    expected = KeyedSketch(1, columns=["x"])
    expected.insert(ids[live_rows], ids[live_rows], keys=cities[live_rows])
    with closing(open_embedded_shard(config, None, None)) as shard:
        rejects = shard.apply_rows(rows[:4]) + shard.apply_rows(rows[4:])
        assert [reject.offset for reject in rejects] == [3]
        assert (shard.sketch, shard.create_header().cutoff) == (expected, START + 10)


def test_replay_equals_a_live_read_of_records_without_coordinates():
    config = build_config(records={"timestamp": "ts", "where": {"status": "open"}})
    log = [(0, 1, [1]), (0, 2, [2]), (50, 1, None), (100, 1, None), (100, 2, None), (150, 1, None)]
    events = [
        {"id": id_, "ts": START + seconds, "status": "open"} | ({"point": point} if point else {})
        for seconds, id_, point in log
    ]
    expected = Sketch(1)
    expected.insert([[1]], [1])
    with ExitStack() as stack:
        live, replay = (stack.enter_context(closing(TableShard(config, IDENTITY, 0, None))) for _ in range(2))
        for event in events:  # each arrives 40 seconds late, when the previous record of its id has expired
            now = event["ts"] + 40
            live.advance_cutoff(1000 * (now - 60))
            apply_events(live, [event], reached_at=now - 1)
        replay.advance_cutoff(1000 * (now - 60))
        apply_events(replay, events)
        assert live.sketch == replay.sketch == expected


def test_record_with_an_unreadable_timestamp_is_rejected_and_changes_nothing():
    with closing(TableShard(build_config(records={"timestamp": "ts"}), IDENTITY, 0, None)) as shard:
        events = [
            {"id": 1, "ts": START, "point": [1]},
            {"id": 1, "ts": "soon", "point": [2]},
            {"id": 1, "point": [3]},
        ]
        assert ["`ts`" in reject.reason for reject in apply_events(shard, events)] == [True, True]
        np.testing.assert_array_equal(shard.sketch.coreset().points, [[1]])


def test_cutoff_is_committed_and_a_longer_window_needs_a_replay(tmp_path):
    config = build_config(records={"timestamp": "ts"})
    with closing(TableShard(config, IDENTITY, 0, tmp_path)) as shard:
        apply_events(shard, [{"id": id_, "ts": START + id_, "point": [1]} for id_ in range(3)])
        shard.commit()
        shard.advance_cutoff(1000 * START)
        shard.commit()
        metadata = shard.export_metadata()
    with closing(TableShard(config, IDENTITY, 0, tmp_path)) as shard:
        assert (len(shard.sketch), shard.export_metadata()) == (2, metadata)
    longer, identity = replace(config, window="2m"), replace(IDENTITY, window=120)
    with closing(TableShard(longer, identity, 0, tmp_path)) as shard:
        assert (shard.offsets, shard.create_header().cutoff) == ({}, None)
    with closing(TableShard(longer, identity, 0, tmp_path, replay_error="the topic is truncated")) as shard:
        assert (len(shard.sketch), shard.create_header().cutoff) == (2, START)
    with pytest.raises(UserError, match="`window` was increased"):
        TableShard(replace(longer, shards=2), identity, 0, tmp_path, replay_error="the topic is truncated")
