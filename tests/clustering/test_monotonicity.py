"""No centre update raises the cost, under any objective, metric or constraint."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sketches import Coreset
from sketches.clustering.nearest import PointSet
from sketches.clustering.refinement import Problem, evaluate_solution, refine_solution, take_step
from sketches.clustering.swaps import propose_swaps, try_swaps
from sketches.constraints.center_update import move_centers
from sketches.constraints.kcenter import move_to_ball_centers
from sketches.constraints.problem import ConstrainedProblem, Flows
from sketches.space import Space

METRICS = ("euclidean", "cosine", "haversine")
RELAXATIONS = (1.0, 1.6, 1.9)
SEEDS = range(40)


def generate_points(rng, count, metric, dim, spread):
    """Return embedded points. On the sphere, `spread` ranges from a small cap to the entire surface."""
    if metric == "haversine":
        return Space(metric).embed(rng.uniform(-1, 1, (count, 2)) * [180, 90] * min(spread, 1) + [20, 0])
    return Space(metric).embed(1 + spread * rng.normal(size=(count, dim)))


def generate_problem(seed, metric, power, fixed_count=0, has_candidates=False):
    """Return a random problem, distinct centres for it, and the generator."""
    rng = np.random.default_rng(seed)
    dim, spread, k = rng.choice([2, 3, 64]), rng.choice([1e-4, 0.3, 100]), fixed_count + rng.integers(1, 4)
    rows, sites = (generate_points(rng, count, metric, dim, spread) for count in (rng.choice([5, 60]), 12))
    weights = rng.pareto(1, len(rows)) + 0.1 if seed % 2 else np.ones(len(rows))
    problem = ConstrainedProblem(
        base=Problem(PointSet(rows), weights, power, metric != "euclidean"),
        space=Space(metric),
        objective="k-means" if power == 2 else "k-median",
        k=k,
        initial_centers=rows[:0],
        effort=1,
        fixed=sites[:fixed_count],
        candidates=sites[fixed_count:] if has_candidates else None,
    )
    starts_on_points = seed % 3 == 0 and not has_candidates
    return problem, np.vstack([problem.fixed, (rows if starts_on_points else sites)[fixed_count:k]]), rng


def generate_flows(problem, rng):
    """Return arbitrary split flows. Size bounds, fairness and outliers affect an update only through these."""
    count = 2 * len(problem.points)
    point_indices = rng.integers(len(problem.points), size=count)
    return Flows(point_indices, rng.integers(problem.k, size=count), problem.weights[point_indices])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("power", [1, 2])
def test_unconstrained_step_never_raises_cost(metric, power):
    for seed in SEEDS:
        problem, centers, rng = generate_problem(seed, metric, power)
        solution = evaluate_solution(problem.base, centers)
        for _ in range(15):
            previous_cost, solution = (
                solution.cost,
                take_step(problem.base, solution, rng.choice(RELAXATIONS)),
            )
            assert solution.cost <= previous_cost * (1 + 1e-9), seed
        if metric != "euclidean":
            assert_allclose(np.linalg.norm(solution.centers, axis=1), 1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(("fixed_count", "has_candidates"), [(0, False), (1, False), (1, True)])
def test_constrained_update_never_raises_cost(metric, power, fixed_count, has_candidates):
    for seed in SEEDS:
        problem, centers, rng = generate_problem(seed, metric, power, fixed_count, has_candidates)
        flows, costs = generate_flows(problem, rng), []
        for _ in range(8):
            costs.append(problem.compute_costs(centers)[flows.labels, flows.point_indices] @ flows.weights)
            centers = move_centers(problem, centers, flows, rng.choice(RELAXATIONS))
        assert (np.diff(costs) <= 1e-9 * costs[0]).all(), seed
        assert has_candidates or costs[-1] < costs[0], seed
        assert_array_equal(centers[:fixed_count], problem.fixed)


@pytest.mark.parametrize("metric", METRICS)
def test_kcenter_update_never_raises_radius(metric):
    for seed in SEEDS:
        problem, centers, rng = generate_problem(seed, metric, 1)
        flows = generate_flows(problem, rng)
        initial_radius, final_radius = (
            problem.compute_distances(trial)[flows.labels, flows.point_indices].max()
            for trial in (centers, move_to_ball_centers(problem, centers, flows, 20))
        )
        assert final_radius <= initial_radius * (1 + 1e-9), seed


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("power", [1, 2])
def test_accepted_swaps_lower_cost(metric, power):
    accepted_count = 0
    for seed in SEEDS:
        problem, centers, rng = generate_problem(seed, metric, power)
        solution = evaluate_solution(problem.base, centers)
        min_gain = solution.cost / 100
        centers = try_swaps(problem.base, solution, propose_swaps(problem.base, solution, 20, rng), min_gain)
        if centers is not None:
            accepted_count += 1
            assert evaluate_solution(problem.base, centers).cost < solution.cost - min_gain, seed
    assert accepted_count > len(SEEDS) / 2


def test_spherical_median_stays_on_optimal_point():
    # The tangential gradients of the four light points cancel, but the Euclidean median is inside the sphere.
    rows = Space("cosine").embed(np.array([[0, 0, 1], [1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0.2]]))
    problem = Problem(PointSet(rows), np.ones(5), 1, spherical=True)
    assert_array_equal(refine_solution(problem, evaluate_solution(problem, rows[:1]), 0, 5).centers, rows[:1])


@pytest.mark.parametrize("objective", ["k-median", "k-means"])
@pytest.mark.parametrize("options", [{}, {"effort": 2}, {"outliers": 1}, {"fixed": np.eye(1, 256)}])
def test_cosine_cost_beats_generating_centers_in_high_dimension(objective, options):
    rng = np.random.default_rng(0)
    true_centers = rng.normal(size=(20, 256))
    points = rng.normal(size=(2000, 256)) + 0.35 * true_centers[rng.integers(20, size=2000)]
    coreset = Coreset(points, metric="cosine")
    result = coreset.cluster(20 + ("fixed" in options), objective, **options)
    assert result.cost < coreset.cost(true_centers, objective)
