"""Cluster ids and centres across successive results."""

import json

import numpy as np
import pytest

from sketches import Coreset, Sketch
from sketches.clustering.identity import Change, Previous
from sketches.errors import InvalidInputError

for_each_objective = pytest.mark.parametrize("objective", ["k-median", "k-means"])
LOCATIONS = [(0, 0), (30, 0), (0, 30)]


def generate_groups(locations, sizes=300, seed=0, spread=1.0):
    rng = np.random.default_rng(seed)
    sizes = np.broadcast_to(sizes, len(locations))
    return np.vstack(
        [rng.normal(mean, spread, (n, len(mean))) for mean, n in zip(locations, sizes, strict=True)]
    )


def round_trip_as_json(result):
    fields = {name: np.asarray(getattr(result, name)).tolist() for name in Previous._fields}
    return Previous(**json.loads(json.dumps(fields)))


def test_cold_start_creates_every_cluster():
    result = Coreset(generate_groups(LOCATIONS)).cluster(3)
    assert (result.ids.tolist(), result.next_id) == ([0, 1, 2], 3)
    assert result.changes == [Change("born", cluster_id, ()) for cluster_id in range(3)]


@for_each_objective
@pytest.mark.parametrize(
    "convert_previous", [lambda result: result, round_trip_as_json, lambda result: result.centers]
)
@pytest.mark.parametrize("new_location", [(0, 60), (-40, -40), (5000, 0)])
@pytest.mark.parametrize(("old_size", "new_size"), [(300, 300), (3000, 20), (20, 3000)])
def test_replaced_group_gets_new_id(objective, convert_previous, new_location, old_size, new_size):
    before = Coreset(generate_groups(LOCATIONS, [300, 300, old_size])).cluster(3, objective)
    locations = [*LOCATIONS[:2], new_location]
    after = Coreset(generate_groups(locations, [300, 300, new_size])).cluster(
        3, objective, previous=convert_previous(before)
    )
    first, second, third = before.predict(LOCATIONS)
    assert after.predict(locations).tolist() == [first, second, 3]
    assert after.changes == [Change("died", third), Change("born", 3)]


@for_each_objective
@pytest.mark.parametrize(("spread", "step_length"), [(1, 0.02), (1, 2), (0, 2)])
def test_moving_group_keeps_id(objective, spread, step_length):
    result = first = Coreset(generate_groups(LOCATIONS, spread=spread)).cluster(3, objective)
    for step in range(1, 41):
        locations = [*LOCATIONS[:2], (0, 30 + step * step_length)]
        result = Coreset(generate_groups(locations, spread=spread)).cluster(3, objective, previous=result)
        assert result.changes == []
    moved = (result.centers - first.centers)[first.predict(LOCATIONS)]
    assert not moved[:2].any()
    assert moved[2] == pytest.approx([0, 40 * step_length], abs=0.15)


@for_each_objective
@pytest.mark.parametrize("small_size", [300, 15])
def test_changing_k_splits_and_merges_clusters(objective, small_size):
    locations = [(0, 0), (100, 0), (100, 20)]
    coreset = Coreset(generate_groups(locations, [300, 300, small_size]))
    two = coreset.cluster(2, objective)
    three = coreset.cluster(3, objective, previous=two)
    assert three.changes == [Change("split", 2, (two.predict(locations)[1],))]
    again = coreset.cluster(2, objective, previous=three)
    (removed,) = set(three.ids) - set(again.ids)
    assert again.changes == [Change("merged", removed, (again.predict(locations)[1],))]
    assert coreset.cluster(3, objective, previous=again).changes[0].cluster == 3


def test_ids_are_not_reused_after_empty_result():
    full, empty = Coreset(generate_groups(LOCATIONS)), Coreset(np.empty((0, 2)))
    removed = empty.cluster(3, previous=full.cluster(3))
    assert removed.changes == [Change("died", cluster_id) for cluster_id in range(3)]
    second_empty = empty.cluster(3, previous=round_trip_as_json(removed))
    assert second_empty.changes == []
    assert full.cluster(3, previous=round_trip_as_json(second_empty)).ids.tolist() == [3, 4, 5]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "haversine"])
def test_unchanged_data_gives_identical_centers(metric):
    coreset = Coreset(generate_groups([(10, 0), (30, 20), (0, 30)]), metric=metric)
    before = coreset.cluster(3)
    after = coreset.cluster(3, seed=5, previous=round_trip_as_json(before))
    assert np.array_equal(after.centers, before.centers)
    assert after.changes == []


@for_each_objective
def test_sampling_noise_reassigns_few_points(objective):
    points = np.random.default_rng(0).uniform(size=(63000, 2))
    sketch = Sketch(2)
    sketch.insert(points[:60000])
    result = sketch.cluster(20, objective)
    for start in range(0, 3000, 300):
        sketch.delete(points[start : start + 300])
        sketch.insert(points[60000 + start : 60300 + start])
        before, result = result, sketch.cluster(20, objective, previous=result)
        assert result.changes == []
        assert np.mean(before.predict(points) != result.predict(points)) < 0.005


@for_each_objective
def test_gradual_drift_does_not_accumulate(objective):
    points = np.random.default_rng(0).uniform(size=(6000, 2)) * [4, 1]
    points, result = points[np.argsort(points[:, 0])], None
    for start in range(0, 4000, 50):
        coreset = Coreset(points[start : start + 2000])
        result = coreset.cluster(8, objective, previous=result)
        if start % 500 == 450:
            assert result.cost < 1.02 * coreset.cluster(8, objective).cost
        assert (np.diff(result.ids) > 0).all()


@pytest.mark.parametrize(
    ("invalid_fields", "message"),
    [
        ({"ids": [0, 0, 1]}, "previous.ids must be 3 distinct"),
        ({"ids": [0, 1]}, "previous.ids must be 3 distinct"),
        ({"ids": [-1, 0, 1]}, "previous.ids must be 3 distinct"),
        ({"next_id": 2}, "previous.next_id"),
        ({"sizes": [1, 2]}, "previous.sizes"),
        ({"mean_distances": [1, 1, np.nan]}, "previous.mean_distances"),
    ],
)
def test_invalid_previous_is_rejected(invalid_fields, message):
    coreset = Coreset(generate_groups(LOCATIONS, 10))
    with pytest.raises(InvalidInputError, match=message):
        coreset.cluster(3, previous=round_trip_as_json(coreset.cluster(3))._replace(**invalid_fields))
