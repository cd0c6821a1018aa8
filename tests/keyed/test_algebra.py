"""Each key's sketch equals one that was given only that key's rows, whatever the history."""

import numpy as np
import pytest

from sketches import KeyedSketch, Sketch
from sketches.keyed import buffer, entries

OPTIONS = [
    {},
    {"dtype": "float32", "weighted": True, "grouped": True},
    {"delta": 9, "seed": 3},
    {"metric": "cosine"},
    {"project": 1},
    {"delta": 9, "method": "telescoping"},
]


def generate_events(rng, options, row_count=300):
    """Return `update` arguments with repeated points, missing ids, weights of 0 and unmatched deletions."""
    source_rows = rng.integers(0, row_count // 2, row_count)
    events = {
        "X": rng.integers(1, 10, (row_count, 2)),
        "ids": rng.choice(np.array([None, None, 1, -2, "a", *range(50)], object), row_count),
        "keys": rng.choice(
            np.array(["", "Köln", "a\0b", "a", "7", "rare"], object), row_count, p=[0.19] * 5 + [0.05]
        ),
    }
    if rng.random() < 0.3:
        events["ids"][:] = None
    if options.get("weighted"):
        events |= {"weights": rng.integers(0, 3, row_count) / 2, "groups": rng.choice(["f", "m"], row_count)}
    events = {name: values[source_rows] for name, values in events.items()}
    return events | {"signs": rng.choice([1, 1, 1, -1], row_count)}


def take_rows(events, rows):
    return {name: values[rows] for name, values in events.items()}


def build_sharded(rng, events, options):
    shards = [KeyedSketch(2, **options) for _ in range(rng.integers(1, 4))]
    order = rng.permutation(len(events["X"]))
    for rows in np.split(order, np.sort(rng.integers(0, len(order), rng.integers(0, 8)))):
        shard = shards[rng.integers(len(shards))]
        shard.update(**take_rows(events, rows))
        if rng.random() < 0.5:
            len(shard)  # flushes the buffer
    return sum((KeyedSketch.from_bytes(shard.to_bytes()) for shard in shards[1:]), shards[0])


def limit_block_rows(monkeypatch, row_count):
    initialize = entries.EntryCodec.__init__

    def initialize_with_limit(codec, settings):
        initialize(codec, settings)
        codec.max_block_rows, codec.max_exact_rows = row_count, row_count // 2

    monkeypatch.setattr(entries.EntryCodec, "__init__", initialize_with_limit)


@pytest.mark.parametrize("has_large_keys", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_key_equals_sketch_of_its_rows(options, has_large_keys, monkeypatch):
    monkeypatch.setattr(buffer, "INDEXING_ROWS", 100)
    if has_large_keys:
        limit_block_rows(monkeypatch, 8)
    for seed in range(1 if "method" in options else 4):
        rng = np.random.default_rng(seed)
        events = generate_events(rng, options)
        keyed, other = build_sharded(rng, events, options), build_sharded(rng, events, options)
        assert keyed == other
        assert has_large_keys or keyed.to_bytes() == other.to_bytes()
        assert keyed.count == events["signs"].sum()
        assert keyed.keys() == sorted(set(events["keys"]))
        for key in keyed:
            rows, expected = (
                take_rows(events, np.array([name == key for name in events["keys"]])),
                Sketch(2, **options),
            )
            del rows["keys"]
            expected.update(**rows)
            assert keyed[key] == expected
            coreset, expected_coreset = keyed.coreset(key), expected.coreset()
            assert coreset.cost([[1, 2]]) == pytest.approx(expected_coreset.cost([[1, 2]]))
            assert coreset.unmatched_deletes == expected_coreset.unmatched_deletes
            assert coreset.repeated_items == expected_coreset.repeated_items
        keyed.update(**events | {"signs": -events["signs"]})
        assert (keyed.keys(), keyed.count, keyed.nbytes) == ([], 0, 0)
        assert keyed != other


def test_delta_of_changed_keys_restores_the_sketch():
    keyed = KeyedSketch(1)
    keyed.insert([1, 2, 3], keys=["emptied", "changed", "unchanged"])
    replica, tracker, other_tracker = keyed.copy(), keyed.track_changes(), keyed.track_changes()
    keyed.update([1, 4, 5], [-1, 1, 1], keys=["emptied", "changed", "new"])
    changed_keys = tracker.pop_keys()
    assert changed_keys == other_tracker.pop_keys() == {"emptied", "changed", "new"}
    assert tracker.pop_keys() == set()
    delta = KeyedSketch.from_bytes(keyed.select_keys(changed_keys).to_bytes())
    assert delta.get_counts() == {"changed": 2, "new": 1}
    assert (keyed - replica).keys() == sorted(changed_keys)
    replica.replace_keys(delta, changed_keys)
    assert replica == keyed
    assert replica.count == 4
    keyed.discard_keys(["changed", "absent"])
    assert (keyed.keys(), keyed.count, replica.count) == (["new", "unchanged"], 2, 4)
    assert "changed" in tracker.pop_keys()


def test_cluster_solves_only_changed_keys():
    keyed = KeyedSketch(1)
    keyed.insert([0, 1, 9, 0, 1, 9], keys=[1, 1, 1, 2, 2, 2])
    first = keyed.cluster(2, "k-means")
    keyed.insert([11], keys=2)
    second = keyed.cluster(2, "k-means", previous=first)
    assert second[1].centers is first[1].centers
    assert (len(first[1].changes), second[1].changes) == (2, [])
    assert (second["2"].ids.tolist(), second["2"].cost) == (first["2"].ids.tolist(), 2.5)
    assert len(keyed.cluster(1, "k-means", previous=second)[1].centers) == 1
    keyed.discard_keys([1])
    assert list(keyed.cluster(2, "k-means", previous=second)) == ["2"]
    emptied = keyed.cluster(2, "k-means", previous=second, keys=[1])[1]
    assert [change.type for change in emptied.changes] == ["died", "died"]
