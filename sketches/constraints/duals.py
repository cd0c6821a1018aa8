"""Approximate dual variables for the assignment problem, from L-BFGS-B on a smoothed dual objective.

Each point is divided among the centres by a softmin of cost plus offset. The dual has one variable for each
inequality, whatever the number of points.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from sketches.clustering.distances import compute_weighted_sum
from sketches.constraints.load_constraints import LoadConstraints
from sketches.constraints.problem import Flows
from sketches.jit import kernel

SOFTMIN_TEMPERATURE = 0.03  # as a fraction of the cost scale
SOFTMIN_CUTOFF = 10.0  # a centre that costs this many temperatures more than the best receives no weight

# The controller finds only loaded libraries, so it must be created after the import of scipy.optimize.
_blas_controller, _blas_limit, _blas_lock = ThreadpoolController(), ExitStack(), threading.Lock()
_blas_user_count = 0


class DualEstimate(NamedTuple):
    """The result of `estimate_duals`."""

    duals: np.ndarray
    flows: Flows  # the softmin assignment under `duals`
    cost: float  # the Lagrangian: the cost of `flows` plus each violation times its dual variable


class _SoftminState(NamedTuple):
    costs: np.ndarray  # (columns, n)
    group_indices: np.ndarray
    weights: np.ndarray
    temperature: float
    # Outputs of `_evaluate_softmin`:
    min_costs: np.ndarray  # (n,) each point's minimum cost plus offset
    normalizers: np.ndarray  # (n,) each point's sum of exponentials
    loads: np.ndarray


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last of overlapping callers removes it.

    L-BFGS-B otherwise starts BLAS's threads for tiny matrices. They spin, and wait for any core that is busy.
    """
    global _blas_user_count
    with _blas_lock:
        if not _blas_user_count:
            _blas_limit.enter_context(_blas_controller.limit(limits=1, user_api="blas"))
        _blas_user_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limit.close()


def estimate_duals(
    constraints: LoadConstraints, costs: np.ndarray, duals: np.ndarray, cost_scale: float, max_steps: int
) -> DualEstimate:
    """Improve `duals` by up to `max_steps` iterations.

    costs: (columns, n) costs per unit of weight.
    cost_scale: a typical unit cost, above 0. It sets the softmin's temperature.
    """
    point_count, loads = costs.shape[1], np.empty(constraints.shape)
    state = _SoftminState(
        costs,
        constraints.group_indices,
        constraints.weights,
        SOFTMIN_TEMPERATURE * cost_scale,
        np.empty(point_count),
        np.empty(point_count),
        loads,
    )
    mean_size = constraints.weights.sum() / len(costs)

    def evaluate_dual(values: np.ndarray) -> tuple[float, np.ndarray]:
        softmin_sum = _evaluate_softmin(state, constraints.compute_offsets(values))
        violations = constraints.matrix @ loads.ravel() - constraints.bounds
        return softmin_sum - compute_weighted_sum(values, constraints.bounds), violations

    initial_value, _ = evaluate_dual(duals)
    # In these units the curvature is about 1 for both small and large clusters.
    sizes = np.maximum(loads[-1, constraints.columns], np.abs(constraints.bounds))
    units = cost_scale / np.sqrt(np.clip(sizes / mean_size, 1e-3, 1e3))

    def evaluate_loss(scaled_duals: np.ndarray) -> tuple[float, np.ndarray]:
        value, violations = evaluate_dual(scaled_duals * units)
        return (initial_value - value) / (cost_scale * mean_size), -violations * units / (
            cost_scale * mean_size
        )

    if len(duals):
        options = {"maxiter": max_steps, "gtol": 0.1 / max_steps, "ftol": 0.0}
        bounds = [(0, None)] * len(duals)
        with limit_blas_threads():
            result = minimize(
                evaluate_loss, duals / units, jac=True, method="L-BFGS-B", bounds=bounds, options=options
            )
        duals = result.x * units
    _, violations = evaluate_dual(duals)
    flows = Flows(*_extract_flows(state, constraints.compute_offsets(duals)))
    flow_cost = compute_weighted_sum(flows.weights, costs[flows.labels, flows.point_indices])
    return DualEstimate(duals, flows, flow_cost + compute_weighted_sum(duals, violations))


@kernel
def _evaluate_softmin(state: _SoftminState, offsets: np.ndarray) -> float:
    """Return the weighted sum of the points' softmins, and fill the outputs in `state`."""
    costs, group_indices, weights, temperature, min_costs, normalizers, loads = state
    column_count, point_count = costs.shape
    adjusted, exponentials = np.empty(column_count), np.empty(column_count)
    active = np.empty(column_count + 1, np.uint64)
    for group in range(len(loads)):
        for j in range(column_count):
            loads[group, j] = 0.0
    softmin_sum = 0.0
    for i in range(point_count):
        row, min_cost = np.uint64(group_indices[i]), np.inf
        for j in range(column_count):
            adjusted[j] = costs[j, i] + offsets[row, j]
            min_cost = min(min_cost, adjusted[j])
        active_count, cutoff = 0, min_cost + SOFTMIN_CUTOFF * temperature
        for j in range(column_count):
            active[np.uint64(active_count)] = j
            active_count += adjusted[j] <= cutoff
        min_costs[i] = min_cost
        if active_count == 1:
            normalizers[i] = 1.0
            loads[row, active[0]] += weights[i]
            softmin_sum += weights[i] * min_cost
            continue
        normalizer = 0.0
        for index in range(active_count):
            exponentials[index] = np.exp((min_cost - adjusted[active[index]]) / temperature)
            normalizer += exponentials[index]
        for index in range(active_count):
            loads[row, active[index]] += weights[i] * exponentials[index] / normalizer
        normalizers[i] = normalizer
        softmin_sum += weights[i] * (min_cost - temperature * np.log(normalizer))
    for group in range(len(loads) - 1):
        for j in range(column_count):
            loads[len(loads) - 1, j] += loads[group, j]
    return softmin_sum


@kernel
def _extract_flows(state: _SoftminState, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays of the softmin's flows. `offsets` must be those of the last `_evaluate_softmin` call."""
    costs, group_indices, weights, temperature, min_costs, normalizers, _ = state
    # Allocate for every pair. Pages that are never written use no memory.
    point_indices, labels = np.empty(costs.size, np.int64), np.empty(costs.size, np.int64)
    flow_weights, count = np.empty(costs.size), 0
    for j in range(len(costs)):
        for i in range(len(min_costs)):
            cost = costs[j, i] + offsets[np.uint64(group_indices[i]), j]
            if cost <= min_costs[i] + SOFTMIN_CUTOFF * temperature:
                point_indices[count], labels[count] = i, j
                flow_weights[count] = (
                    weights[i] * np.exp((min_costs[i] - cost) / temperature) / normalizers[i]
                )
                count += 1
    return point_indices[:count].copy(), labels[:count].copy(), flow_weights[:count].copy()
