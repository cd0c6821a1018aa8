"""The synthetic data of `streamproc demo`: riders who arrive in, move around and leave a city."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamproc.batches import build_point_column
from streamproc.protocol import Clustering

CLUSTER_COUNT = 6
DISTRICTS = [(0, 0), (12, 2), (5, 11), (-9, 8), (-6, -10)]
NEW_DISTRICT = (20, -15)
DISTRICT_RADIUS = 6
REMOTE_LOCATION = (9000, 4000)
REMOTE_RIDER_COUNT = 12
FINAL_RIDER_COUNT = 1000
MOVING_FRACTION = 0.1  # of the riders, in each second of a live demo
CROWD_INTERVAL_SECONDS = 8


class ScenarioStep(NamedTuple):
    """A description and its events. `is_compared` marks the step to compare with a full recomputation."""

    title: str
    tables: list[pa.Table]
    is_compared: bool = False


class Comparison(NamedTuple):
    """The true costs of the sketch's centres and of centres computed from every live point."""

    sketch_cost: float
    full_cost: float
    full_seconds: float
    miss_probability: float  # that a uniform sample of the coreset's size has no remote rider


class City:
    """Generates tables of events. It keeps the live `points`, shape (n, 2), so that results can be checked."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._random = np.random.default_rng(seed)
        self.points = np.empty((0, 2))
        self._ids = np.empty(0, np.int64)
        self._next_id = 0

    def generate_scenario(self, rider_count: int) -> Iterator[ScenarioStep]:
        """Yield the five steps of the demo. `points` reflects each step while it is the latest."""
        district_size = rider_count // len(DISTRICTS)
        arrivals = [self._insert_riders(center, district_size) for center in DISTRICTS]
        yield ScenarioStep(f"{len(self.points):,} riders appear in {len(DISTRICTS)} districts.", arrivals)
        yield ScenarioStep(
            f"Everyone near {DISTRICTS[0]} leaves, and a crowd gathers at {NEW_DISTRICT}.",
            [
                self._delete_riders(self._select_district(DISTRICTS[0])),
                self._insert_riders(NEW_DISTRICT, district_size),
            ],
        )
        yield ScenarioStep(
            f"The riders near {DISTRICTS[1]} move 10 east.",
            [self._move_riders(self._select_district(DISTRICTS[1]), np.array([10, 0]))],
        )
        yield ScenarioStep(
            f"Just {REMOTE_RIDER_COUNT} riders turn up far away, at {REMOTE_LOCATION}.",
            [self._insert_riders(REMOTE_LOCATION, REMOTE_RIDER_COUNT)],
            is_compared=True,
        )
        yield ScenarioStep(
            f"All but {FINAL_RIDER_COUNT:,} leave. The sketch recovers so few points exactly.",
            [self._delete_riders(self._random.permutation(len(self.points)) >= FINAL_RIDER_COUNT)],
        )

    def generate_traffic(self, rider_count: int) -> Iterator[list[pa.Table]]:
        """Yield each second's events without end: crowds drift, and periodically a new one replaces the oldest."""
        crowd_size = rider_count // CLUSTER_COUNT
        yield [self._insert_riders(center, crowd_size) for center in (*DISTRICTS, NEW_DISTRICT)]
        velocities = self._random.normal(0, 0.6, (CLUSTER_COUNT, 2))
        for second in itertools.count(1):
            is_moving = self._random.random(len(self.points)) < MOVING_FRACTION
            noise = self._random.normal(0, 0.6, (is_moving.sum(), 2))
            tables = [
                self._move_riders(
                    is_moving, velocities[self._ids[is_moving] // crowd_size % CLUSTER_COUNT] + noise
                )
            ]
            if second % CROWD_INTERVAL_SECONDS == 0:
                candidates = self._random.integers((-16, -16), (24, 14), (20, 2))
                x, y = min(candidates, key=lambda center: self._select_district(center).sum())
                tables.append(self._delete_riders(self._ids < self._ids[0] + crowd_size))
                tables.append(self._insert_riders((x, y), crowd_size))
            yield tables

    def compare_with_recomputation(self, clustering: Clustering) -> Comparison:
        """Evaluate `clustering` on all live points, and cluster those points without a sketch."""
        from sketches import Coreset  # loads the kernels

        all_points = Coreset(self.points)
        start = time.perf_counter()
        full = all_points.cluster(CLUSTER_COUNT, seed=self._seed)
        full_seconds = time.perf_counter() - start
        cost = all_points.cost(np.array([cluster.center for cluster in clustering.clusters]), "k-median")
        miss_probability = (1 - min(1, clustering.coreset_size / len(self.points))) ** REMOTE_RIDER_COUNT
        return Comparison(cost, full.cost, full_seconds, miss_probability)

    def _select_district(self, center: tuple[int, int]) -> np.ndarray:
        return np.linalg.norm(self.points - center, axis=1) < DISTRICT_RADIUS

    def _insert_riders(self, center: tuple[int, int], count: int) -> pa.Table:
        points = self._random.normal(center, 1.0, (count, 2))
        ids = np.arange(self._next_id, self._next_id + count)
        self._next_id += count
        self.points, self._ids = np.concatenate([self.points, points]), np.concatenate([self._ids, ids])
        return _build_events("insert", ids, point=points)

    def _delete_riders(self, mask: np.ndarray) -> pa.Table:
        events = _build_events("delete", self._ids[mask], point=self.points[mask])
        self.points, self._ids = self.points[~mask], self._ids[~mask]
        return events

    def _move_riders(self, mask: np.ndarray, displacement: np.ndarray) -> pa.Table:
        old_points = self.points[mask]
        self.points[mask] += displacement
        return _build_events("update", self._ids[mask], point=self.points[mask], old=old_points)


def _build_events(op: str, ids: np.ndarray, **points: np.ndarray) -> pa.Table:
    columns = {name: build_point_column(X) for name, X in points.items()}
    return pa.table({"op": pa.repeat(op, len(ids)), "id": ids, **columns})
