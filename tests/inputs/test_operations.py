"""The functions on `EventBatch` that files and the client use directly."""

import numpy as np
import pyarrow as pa

from streamproc.batches import EventBatch, Operation, parse_operations
from streamproc.pipeline.decoders.columns import build_table, convert_table
from streamproc.pipeline.events.operations import (
    create_row_validator,
    derive_signed_items,
    find_incomplete_removal,
    split_updates,
)
from tests.inputs.helpers import build_config

CONFIG = build_config({"dim": 1, "weight": "w", "group": "g"})
EVENTS = EventBatch(
    points=np.array([[1.0], [2.0], [3.0], [4.0]]),
    operations=parse_operations(pa.array([None, " Update", "update", "DELETE"])),
    ids=pa.array([1, 2, 3, 4]),
    weights=np.array([10.0, 20, 30, 40]),
    groups=pa.array(["a", "b", "c", None]),
    old_points=np.array([[np.nan], [-2.0], [-3.0], [np.nan]]),
    old_weights=np.array([np.nan, 21, np.nan, np.nan]),
    old_groups=pa.array([None, None, "z", None]),
    has_old_point=np.array([False, True, True, False]),
)
# Sign, id, coordinate, weight and group.
EXPECTED_ITEMS = [
    (1, 1, 1, 10, "a"),
    (-1, 2, -2, 21, "b"),
    (1, 2, 2, 20, "b"),
    (-1, 3, -3, 30, "z"),
    (1, 3, 3, 30, "c"),
    (-1, 4, 4, 40, ""),
]


def derive_items(events):
    items, errors = derive_signed_items(events, CONFIG.points, create_row_validator(CONFIG.points))
    assert not errors
    columns = (items.signs, items.ids, items.X[:, 0], items.weights, items.groups)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_unstated_old_weight_or_group_is_unchanged():
    assert sorted(derive_items(EVENTS)) == sorted(EXPECTED_ITEMS)


def test_split_updates_puts_each_deletion_before_its_insertion():
    events, rows = split_updates(EVENTS, CONFIG.points)
    assert derive_items(events) == EXPECTED_ITEMS and rows.tolist() == [0, 1, 1, 2, 2, 3]


def test_events_round_trip_through_a_table():
    assert derive_items(convert_table(build_table(EVENTS, CONFIG), CONFIG)) == derive_items(EVENTS)


def test_find_incomplete_removal():
    operations = np.array([Operation.INSERT, Operation.DELETE, Operation.UPDATE], np.int8)
    assert find_incomplete_removal(EventBatch(np.array([[np.nan], [np.nan], [1]]), operations)) == 1
    assert find_incomplete_removal(EventBatch(np.ones((3, 1)), operations)) == 2
    assert find_incomplete_removal(EVENTS) is None
