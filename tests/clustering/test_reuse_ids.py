"""`reuse_ids` keeps cluster ids equal to row indices, and surviving clusters in their rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sketches import Coreset, KeyedSketch, Sketch
from sketches.errors import InvalidInputError
from streamproc.config import make_config
from streamproc.pipeline.queries.sequence import ClusteringSequence
from streamproc.results import build_empty_record


def generate_points(locations):
    """Return 30 points around each of `locations` on the diagonal."""
    return np.repeat(locations, 30)[:, None] + np.random.default_rng(0).normal(size=(30 * len(locations), 2))


def get_locations(result):
    return np.round(result.centers[:, 0], -2).tolist()


@pytest.mark.parametrize("options", [{}, {"max_size": 40}])
def test_new_cluster_takes_the_row_of_a_removed_one(options):
    first = Coreset(generate_points([0, 100, 200, 300])).cluster(4, reuse_ids=True, **options)
    coreset = Coreset(generate_points([0, 200, 300, 900]))
    second = coreset.cluster(4, previous=first, reuse_ids=True, **options)
    row = get_locations(first).index(100)
    assert_array_equal(second.ids, np.arange(4))
    assert get_locations(second) == [
        900 if location == 100 else location for location in get_locations(first)
    ]
    assert [(change.type, change.cluster) for change in second.changes] == [("died", row), ("born", row)]
    assert coreset.cluster(4, previous=second, **options).next_id == 4


def test_rows_stay_stable_when_previous_ids_are_not_row_indices():
    first = Coreset(generate_points([0, 100, 200])).cluster(3)
    first = Coreset(generate_points([500, 100, 900])).cluster(3, previous=first)
    second = Coreset(generate_points([500, 100, 900])).cluster(3, previous=first, reuse_ids=True)
    assert first.ids.max() > 2
    assert_array_equal(second.ids, np.arange(3))
    assert_array_equal(second.centers, first.centers)
    assert second.next_id == first.next_id


def test_ids_stay_row_indices_when_k_changes():
    first = Coreset(generate_points([0, 100, 200, 300])).cluster(4, reuse_ids=True)
    a, _, c, d = get_locations(first)
    smaller = Coreset(generate_points([a, c, d])).cluster(3, previous=first, reuse_ids=True)
    assert (get_locations(smaller), smaller.ids.tolist()) == ([a, d, c], [0, 1, 2])
    assert smaller.changes == [("died", 1, ()), ("merged", 3, (1,)), ("split", 1, (3,))]
    larger = Coreset(generate_points([a, c, d, 900])).cluster(4, previous=smaller, reuse_ids=True)
    assert (get_locations(larger), larger.ids.tolist()) == ([a, d, c, 900], [0, 1, 2, 3])


def test_sketches_pass_the_option_on():
    old, new = generate_points([0, 100]), generate_points([900])
    sketch, keyed = Sketch(2), KeyedSketch(2)
    sketch.insert(old)
    keyed.insert(old, keys="a")
    first, keyed_first = sketch.cluster(2), keyed.cluster(2)
    sketch.update(np.vstack([old[:30], new]), [-1] * 30 + [1] * 30)
    keyed.delete(old[:30], keys="a")
    keyed.insert(new, keys="a")
    second = sketch.cluster(2, previous=first, reuse_ids=True)
    keyed_second = keyed.cluster(2, previous=keyed_first, reuse_ids=True)["a"]
    assert second.ids.tolist() == keyed_second.ids.tolist() == [0, 1]
    assert_allclose(keyed_second.centers, second.centers)


def test_published_ids_stay_row_indices_across_a_restart():
    config = make_config({"name": "s", "points": {"dim": 2}, "clustering": {"k": 2, "reuse_ids": True}})
    record = None
    for locations in ([0, 100], [100, 900], [900, 500]):
        coreset = Coreset(generate_points(locations))
        base = build_empty_record(config, coreset, sequence=0, points=len(coreset))
        record, _ = ClusteringSequence.restore(config, record).solve_next(base, coreset)
        assert [cluster.id for cluster in record.clusters] == [0, 1]
    assert [change.type for change in record.changes] == ["died", "born"]


def test_invalid_value_is_rejected():
    with pytest.raises(InvalidInputError, match="reuse_ids must be True or False, not 'no'"):
        Coreset(generate_points([0])).cluster(1, reuse_ids="no")


def test_constraints_have_a_lower_limit_on_k():
    with pytest.raises(InvalidInputError, match=r"under constraints.*from 1 to 4096"):
        Coreset(generate_points([0])).cluster(5000, outliers=1)
