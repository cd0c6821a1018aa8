"""k-center with a minimum cluster size: alternate a bottleneck assignment with enclosing balls."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from sketches.clustering.seeding import sample_indices
from sketches.constraints.center_update import snap_to_candidates
from sketches.constraints.duals import estimate_duals
from sketches.constraints.facility_location import solve_facility_location
from sketches.constraints.kcenter import complete_centers, move_to_ball_centers, solve_kcenter
from sketches.constraints.labeling_rule import center_offsets
from sketches.constraints.load_constraints import build_load_constraints
from sketches.constraints.outliers import compute_threshold, find_largest, solve_with_outliers
from sketches.constraints.problem import ConstrainedProblem, ConstrainedSolution, Flows
from sketches.constraints.transport import RELATIVE_TOLERANCE, solve_transport
from sketches.errors import ProblemTooLargeError

MAX_PAIRS = 20_000_000  # points times centres
RELOCATION_WORK = 1e6  # relocations times pairs
MIN_RELOCATIONS, MAX_RELOCATIONS = 6, 60
SEARCH_TOLERANCE = 0.005  # the relative precision of the radius during the search
RADIUS_MARGIN = 1e-4  # relative; it covers a point on the boundary whose coordinates the sketch rounded
ANNEALING_SCALES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03)  # successive cost scales for the dual variables, in radii


def solve_kcenter_with_min_size(problem: ConstrainedProblem, rng: np.random.Generator) -> ConstrainedSolution:
    """Solve k-center with `min_size`, and any outliers, fixed centres and candidates.

    Raises `ProblemTooLargeError` above MAX_PAIRS, and `SolverTimeoutError` after the deadline.
    """
    assert problem.k is not None
    if len(problem.points) * problem.k > MAX_PAIRS:
        raise ProblemTooLargeError(
            f"k-center with min_size takes at most {MAX_PAIRS:,} pairs of a point and a centre, not "
            f"{len(problem.points):,} points times k = {problem.k}: cluster a sketch of the points, or lower k"
        )
    unconstrained = solve_kcenter(problem, rng)
    centers, flows = unconstrained.centers, unconstrained.flows
    problem = problem.round_size_bounds(len(centers))
    if np.bincount(flows.labels, flows.weights, len(centers)).min() >= problem.min_size:
        return unconstrained
    return _assign_within_radius(problem, _search_centers(problem, centers, rng))


def _search_centers(problem: ConstrainedProblem, centers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Start from the better of `centers` and k-median's centres, which follow the weight, and relocate centres."""
    median_solver = solve_with_outliers if problem.outliers else solve_facility_location
    median_centers = median_solver(replace(problem, objective="k-median", min_size=0.0), rng).centers
    starts = [centers, complete_centers(problem, median_centers)]
    radius, centers = min(
        (_refine_centers(problem, start, 6) for start in starts), key=lambda trial: trial[0]
    )
    rows, weights, fixed_count = problem.points.rows, problem.weights, len(problem.fixed)
    if len(centers) == fixed_count or radius == 0:
        return centers

    trial_count = int(np.clip(RELOCATION_WORK / (len(rows) * len(centers)), MIN_RELOCATIONS, MAX_RELOCATIONS))
    for trial_index in range(problem.effort * trial_count):
        distances, trial = problem.compute_distances(centers), centers.copy()
        if trial_index % 2:  # move a random centre to a point that is far from the others
            removed = rng.integers(fixed_count, len(centers))
            gaps = np.delete(distances, removed, axis=0).min(axis=0, initial=2 * radius)
            masses = (gaps / (gaps.max() or 1)) ** 8
        else:  # move a centre that needs a large radius into a large cluster
            radii, labels = (
                _compute_required_radii(problem, distances[fixed_count:]),
                distances.argmin(axis=0),
            )
            removed = fixed_count + sample_indices((radii / (radii.max() or 1)) ** 4, 1, rng)[0]
            masses = weights * np.bincount(labels, weights)[labels] / weights.sum()
        trial[removed] = snap_to_candidates(problem, rows[sample_indices(masses, 1, rng)])[0]
        if problem.candidates is not None:
            trial = complete_centers(problem, trial)
        trial_radius, trial = _refine_centers(problem, trial, 2)
        if trial_radius < radius:
            radius, centers = _refine_centers(problem, trial, 4)
    return centers


def _refine_centers(
    problem: ConstrainedProblem, centers: np.ndarray, max_rounds: int
) -> tuple[float, np.ndarray]:
    """Alternate the bottleneck assignment with enclosing balls. Returns the radius and the centres."""
    distances = problem.compute_distances(centers)
    radius = _find_bottleneck_radius(problem, distances, tolerance=SEARCH_TOLERANCE)
    for _ in range(max_rounds):
        trial = move_to_ball_centers(problem, centers, _build_feasible_flows(problem, distances, radius), 100)
        distances = problem.compute_distances(trial)
        if (
            trial_radius := _find_bottleneck_radius(problem, distances, radius * 0.999, SEARCH_TOLERANCE)
        ) == np.inf:
            break
        radius, centers = trial_radius, trial
    return radius, centers


def _compute_required_radii(problem: ConstrainedProblem, distances: np.ndarray) -> np.ndarray:
    """Return the radius that contains `min_size` around each centre, ignoring the other centres."""
    required_weight = problem.min_size * (1 - 1e-9)
    return np.array([row[find_largest(-row, problem.weights, required_weight)[-1]] for row in distances])


def _find_bottleneck_radius(
    problem: ConstrainedProblem, distances: np.ndarray, upper_bound: float = np.inf, tolerance: float = 0.0
) -> float:
    """Return the smallest feasible radius to a relative `tolerance`, or infinity if not below `upper_bound`."""
    min_distances, labels = distances.min(axis=0), distances.argmin(axis=0)
    center_hashes = np.random.default_rng(0).integers(1 << 63, size=(2, len(distances)), dtype=np.uint64)

    def is_feasible(radius: float) -> bool:
        # Points with the same nearest centre and the same centres in range share a node, to keep the network small.
        covered, is_in_range = np.flatnonzero(min_distances <= radius), distances <= radius
        hashes = center_hashes[0, labels]
        for center_hash, row in zip(center_hashes[1], is_in_range, strict=True):
            hashes += center_hash * row
        _, first_points, nodes = np.unique(hashes[covered], return_index=True, return_inverse=True)
        points, weights = covered[first_points], np.bincount(nodes, problem.weights[covered])
        return _fill_deficits(is_in_range[:, points], labels[points], weights, problem.min_size)[1]

    low = compute_threshold(problem, min_distances)
    if (
        low >= upper_bound
        or (low := max(low, _compute_required_radii(problem, distances).max())) >= upper_bound
    ):
        return np.inf
    if is_feasible(low):
        return low
    high, growth = distances.max(where=distances < upper_bound, initial=low), 1.03
    if upper_bound < np.inf and not is_feasible(high):
        return np.inf
    while 0 < low * growth < high:  # search from below, because large radii give dense networks
        if is_feasible(probe := low * growth):
            high = distances.max(where=distances <= probe, initial=low)
            break
        low, growth = probe, growth**2
    radii = distances[(distances > low) & (distances < high)]
    while len(radii := radii[(radii > low) & (radii < high * (1 - tolerance))]):
        median = np.partition(radii, len(radii) // 2)[len(radii) // 2]
        low, high = (low, median) if is_feasible(median) else (median, high)
    return float(high)


def _estimate_offsets(problem: ConstrainedProblem, distances: np.ndarray) -> np.ndarray:
    """Return (k,) offsets that nearly meet `min_size`, by repeatedly lowering the smallest cluster's offset."""
    k, labels, adjusted = len(distances), distances.argmin(axis=0), distances.min(axis=0)
    weights = np.where(adjusted <= compute_threshold(problem, adjusted), problem.weights, 0.0)
    offsets, best_offsets, best_error = np.zeros(k), np.zeros(k), np.inf
    for _ in range(2 * k):
        deficits = np.maximum(problem.min_size - np.bincount(labels, weights, k), 0)
        if (error := (deficits**2).sum()) < best_error:
            best_offsets, best_error = offsets.copy(), error
        j = deficits.argmax()
        if deficits[j] <= 1e-3 * problem.min_size:
            break
        margins = np.where(labels == j, -np.inf, adjusted - distances[j] - offsets[j])
        last_margin = margins[find_largest(margins, weights, deficits[j] * (1 - 1e-9))[-1]]
        if not np.isfinite(last_margin):
            break
        # Stop halfway to the next point, so that no point is on a boundary.
        next_margin = margins[margins < last_margin].max(initial=-np.inf)
        offsets[j] += (last_margin + next_margin) / 2 if np.isfinite(next_margin) else last_margin
        labels[margins >= last_margin] = j
        adjusted = np.where(labels == j, distances[j] + offsets[j], adjusted)
    return best_offsets - best_offsets.min()


def _build_feasible_flows(problem: ConstrainedProblem, distances: np.ndarray, radius: float) -> Flows:
    """Assign by estimated offsets within `radius`, and then move the weight that `min_size` still requires."""
    offsets, covered = _estimate_offsets(problem, distances), np.flatnonzero(distances.min(axis=0) <= radius)
    is_in_range = distances[:, covered] <= radius
    labels = np.where(is_in_range, distances[:, covered] + offsets[:, None], np.inf).argmin(axis=0)
    flows, _ = _fill_deficits(is_in_range, labels, problem.weights[covered], problem.min_size)
    return flows._replace(point_indices=covered[flows.point_indices])


def _fill_deficits(
    is_in_range: np.ndarray, labels: np.ndarray, weights: np.ndarray, min_size: float
) -> tuple[Flows, bool]:
    """Move weight from clusters above `min_size` to those below it, by Rösner and Schmidt's maximum flow.

    Returns the flows, and whether every cluster reaches `min_size`.
    """
    k, n = is_in_range.shape
    surpluses = np.bincount(labels, weights, k) - min_size
    if surpluses.min() >= 0:
        return Flows(np.arange(n), labels, weights), True
    # Capacities are 32-bit integers. Rounding errs towards feasibility, by about 1e-9 of the total weight.
    unit = 2.0 ** (np.ceil(np.log2(max(weights.sum(), k * min_size))) - 30)
    supplies, deficits = np.ceil(weights / unit), np.floor(np.maximum(-surpluses, 0) / unit)
    targets, points = np.nonzero(is_in_range & (np.arange(k)[:, None] != labels))
    source, sink = k + n, k + n + 1
    tails = np.concatenate([np.full(k, source), labels, k + points, np.arange(k)])
    heads = np.concatenate([np.arange(k), k + np.arange(n), targets, np.full(k, sink)])
    capacities = np.concatenate(
        [np.ceil(np.maximum(surpluses, 0) / unit), supplies, supplies[points], deficits]
    )
    network = csr_array((capacities.astype(np.int32), (tails, heads)), shape=(sink + 1, sink + 1))
    result = maximum_flow(network, source, sink)
    moves = result.flow[k:source, :k].tocoo()
    points, targets, moved = (values[moves.data > 0] for values in (moves.row, moves.col, moves.data))
    fractions = np.concatenate([1 - np.bincount(points, moved, n) / supplies, moved / supplies[points]])
    points = np.concatenate([np.arange(n), points])
    flows = Flows(points, np.concatenate([labels, targets]), fractions * weights[points])
    return flows.select_entries(fractions > 0), result.flow_value >= deficits.sum()


def _assign_within_radius(problem: ConstrainedProblem, centers: np.ndarray) -> ConstrainedSolution:
    """Find the cheapest assignment within the bottleneck radius. Because it is optimal, offsets reproduce it."""
    distances, k = problem.compute_distances(centers), len(centers)
    radius = _find_bottleneck_radius(problem, distances) * (1 + RELATIVE_TOLERANCE)
    next_distance = distances.min(where=distances > radius, initial=np.inf)
    labeling_radius = min(radius * (1 + RADIUS_MARGIN), (radius + next_distance) / 2)

    covered, cost_scale = np.flatnonzero(distances.min(axis=0) <= radius), radius or 1.0
    weights = problem.weights[covered]
    min_size = min(problem.min_size, weights.sum() / k)
    subproblem = replace(problem.select_points(covered, weights), outliers=0.0, min_size=min_size)
    # An assignment beyond the radius costs more than any chain of moves that avoids it.
    costs = np.ascontiguousarray(np.where(distances <= radius, distances, 2 * k * cost_scale)[:, covered])
    constraints, duals = build_load_constraints(subproblem, k), np.zeros(k)
    for annealing_scale in ANNEALING_SCALES:
        duals = estimate_duals(constraints, costs, duals, annealing_scale * cost_scale, 100).duals
    duals, flows = solve_transport(constraints, costs, duals, cost_scale)
    # The radius was found with integer capacities, so a negligible weight can be beyond it.
    flows = flows.select_entries(costs[flows.labels, flows.point_indices] <= radius)
    offsets = center_offsets(subproblem, costs, constraints.compute_offsets(duals), flows, cost_scale)
    flows = flows._replace(point_indices=covered[flows.point_indices])
    return ConstrainedSolution(centers, flows, offsets, labeling_radius)
