"""A keyed sketch stays consistent under exceptions and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sketches import KeyedSketch
from sketches.keyed import buffer

from ..sketch.fault_injection import generate_interrupted
from .test_algebra import limit_block_rows

MODULES = ("sketch", "state", "buffer", "entries", "redo_log")


def create_keyed():
    keyed = KeyedSketch(1)
    keyed.insert(np.arange(9), keys=[*["large"] * 6, "grown", "grown", "emptied"])
    keyed.tracker = keyed.track_changes()
    keyed.insert([20], keys="buffered")
    return keyed


def apply_changes(keyed):
    keyed.update([0, 10, 11, 12, 8], [-1, 1, 1, 1, -1], keys=["large", *["grown"] * 3, "emptied"])
    len(keyed)


@pytest.mark.parametrize("operation", ["update", "merge"])
def test_interrupted_change_is_atomic(operation, monkeypatch):
    limit_block_rows(monkeypatch, 4)
    monkeypatch.setattr(buffer, "INDEXING_ROWS", 4)
    before, after, changes = create_keyed(), create_keyed(), KeyedSketch(1)
    apply_changes(after)
    apply_changes(changes)
    action = apply_changes if operation == "update" else lambda keyed: keyed.__iadd__(changes)
    applied_states = set()
    for keyed in generate_interrupted(create_keyed, action, MODULES):
        is_applied = keyed.count == after.count
        assert keyed == (after if is_applied else before)
        assert keyed.tracker.pop_keys() >= {"buffered", *(changes.keys() if is_applied else ())}
        assert sum(keyed.get_counts().values()) == keyed.count
        applied_states.add(is_applied)
    assert applied_states == {False, True}


def test_threads_share_a_keyed_sketch():
    X, keys = np.arange(2000.0), np.arange(2000) % 7
    shared, expected = KeyedSketch(1), KeyedSketch(1)
    expected.insert(X, keys=keys)

    def insert_and_read(rows):
        shared.insert(X[rows], keys=keys[rows])
        snapshot = shared.copy()
        assert snapshot.count % 20 == 0

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(insert_and_read, np.split(np.arange(2000), 100)))
    assert shared.to_bytes() == expected.to_bytes()
