"""Truncations and changes of primary key, on a topic with one uncompacted partition."""

import msgspec
import pytest

from sketches.table.table import SketchTable
from streamproc.errors import UserError
from streamproc.pipeline.events.operations import derive_table_changes
from streamproc.pipeline.modes.ordered_changes import ChangeLogState, apply_ordered_records
from tests.debezium.helpers import XY, build_config, build_records, build_sketch_bytes, load_fixture
from tests.inputs.helpers import get_live_points


def apply_in_order(records, points, batch_size=100, *, has_history=True, state=None):
    """Return the sketch and the reasons of the rejects. The state is serialised between batches."""
    config, state, reasons = build_config(points), state or ChangeLogState(), []
    with SketchTable(**config.get_sketch_options()) as table:

        def apply_events(events):
            changes, errors = derive_table_changes(events, config.points, table.sketch.problems)
            assert not len(table.apply(changes.ids, changes.X, changes.deleted, keep=changes.keep))
            return errors

        def read_history(end_offset):
            return [records.take(slice(end_offset))] if has_history else None

        for start in range(0, len(records), batch_size):
            batch = records.take(slice(start, start + batch_size))
            rejects = apply_ordered_records(
                table, batch, config, state, apply_events, read_history, clear_table=table.clear
            )
            reasons += [reject.reason for reject in rejects]
            state = msgspec.json.decode(msgspec.json.encode(state), type=ChangeLogState)
        return table.sketch, reasons


def build_change(op, table, row_id=None):
    """Return a key and a value. The row with `row_id` has that number as both coordinates."""
    after = {"x": row_id, "y": row_id} if op == "c" else None
    return row_id and {"id": row_id}, {"op": op, "after": after, "source": {"db": "shop", "table": table}}


@pytest.mark.parametrize("batch_size", [1, 100])
def test_truncating_one_of_two_routed_tables_keeps_the_other(batch_size):
    sketch, reasons = apply_in_order(load_fixture("stores-bare", with_headers=True), XY, batch_size)
    assert get_live_points(sketch) == [[3, 3], [4, 4], [5, 5]] and not reasons


def test_row_belongs_to_the_table_of_its_last_record():
    changes = [("c", "a", 1), ("c", "a", 2), ("c", "b", 1), ("c", "b", 3), ("c", "a", 3), ("t", "a")]
    changes += [("c", "a", 4), ("c", "a", 5), ("t", "a"), ("c", "a", 5)]
    sketch, _ = apply_in_order(build_records([build_change(*change) for change in changes]), XY)
    assert get_live_points(sketch) == [[1, 1], [5, 5]]


@pytest.mark.parametrize("state", [ChangeLogState, ChangeLogState.create_unknown])
def test_truncating_the_only_table_needs_no_history(state):
    records = build_records([build_change("c", "a", 1), build_change("t", "a"), build_change("c", "a", 2)])
    assert get_live_points(apply_in_order(records, XY, has_history=False, state=state())[0]) == [[2, 2]]


def test_truncating_a_table_without_rows_needs_no_history():
    records = build_records([build_change("c", "a", 1), build_change("t", "b")])
    assert get_live_points(apply_in_order(records, XY, has_history=False)[0]) == [[1, 1]]


def test_truncating_one_of_two_tables_without_history_raises():
    with pytest.raises(UserError, match=r"stores_east.*stores_west.*expired"):
        apply_in_order(load_fixture("stores-bare", with_headers=True), XY, has_history=False)


@pytest.mark.parametrize("batch_size", [1, 3, 100])
@pytest.mark.parametrize(
    ("fixture", "column", "value"),
    [("toasted-wrapped", "ints", 1234), ("toasted-bare", "doc", 1234), ("moved_vectors-bare", "v", 1)],
)
def test_key_change_keeps_an_omitted_vector(fixture, column, value, batch_size):
    points, records = {"vector": column, "dim": 600}, load_fixture(fixture, with_headers=True)
    redelivered = records.take([*range(len(records)), -3, -2, -1])
    for log in (records, redelivered):
        sketch, _ = apply_in_order(log, points, batch_size)
        assert sketch.to_bytes() == build_sketch_bytes({2: [value] * 600}, points)
