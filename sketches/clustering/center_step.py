"""One update of the centres for fixed labels, in Euclidean space and on the unit sphere.

Every update is a majorize-minimize step. A cluster's cost is bounded above by a *surrogate* that equals it at
the current centre, and the new centre never has a higher surrogate, so it never has a higher cost. Up to a
constant, the surrogate at c is

    mass / 2 * |c - mean|² + anchor_weight * |c - anchor|

For k-means, `mean` is the weighted mean and there is no anchor: this is Lloyd's step. For k-median, the weights
are divided by the current distances: this is Weiszfeld's step, except that the point with the largest such
coefficient, the *anchor*, keeps its exact term. With the centre on the anchor it is the step of Vardi and
Zhang. Elsewhere it lets a centre reach a heavy point, which Weiszfeld's step only approaches.
"""

import math

import numpy as np

from sketches.clustering.distances import compute_squared_distance, reassociating_kernel
from sketches.jit import kernel

MIN_SQUARED_NORM = 1e-24  # a shorter vector has no usable direction
MAX_ANGLE_ITERATIONS = 30


@reassociating_kernel
def update_centers(
    rows: np.ndarray,
    row_indices: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    distances: np.ndarray,
    centers: np.ndarray,
    power: int,
    spherical: bool | None,
    relaxation: float,
) -> None:
    """Update `centers` in place, without raising any cluster's cost in straight-line distance.

    rows: (n, dim) points.
    row_indices: (m,) the rows to use. `weights`, `labels` and `distances` are parallel to it.
    labels: each row's centre, or -1 to ignore the row. A centre with no rows is unchanged.
    distances: from each row to its centre. They are read only if `power` is 1.
    centers: (k, dim).
    power: 1 for k-median, 2 for k-means.
    spherical: whether the rows and centres are unit vectors. The centres then stay on the sphere. None
        means False, and omits the code for the sphere from the compiled kernel.
    relaxation: the factor by which the step is lengthened, from 1 to 2.
    """
    k, dim = centers.shape
    coefficients = np.empty(len(row_indices))
    anchors, anchor_coefficients, anchor_distances = np.zeros(k, np.int64), np.zeros(k), np.full(k, -1.0)
    for index in range(len(row_indices)):
        coefficients[index] = weights[index] if power == 2 else weights[index] / (distances[index] + 1e-200)
    if power == 1:
        for index in range(len(row_indices)):
            j = labels[index]
            if j >= 0 and coefficients[index] > anchor_coefficients[j]:
                anchor_coefficients[j], anchors[j] = coefficients[index], row_indices[index]
                anchor_distances[j] = distances[index]

    shifts, masses, anchor_weights = np.zeros((k, dim)), np.zeros(k), np.zeros(k)
    for index in range(len(row_indices)):
        if labels[index] < 0:
            continue
        i, label = np.uint64(row_indices[index]), np.uint64(labels[index])
        # Rows that coincide with the anchor share its term. Otherwise a centre on them could never move.
        if (
            power == 1
            and distances[index] == anchor_distances[label]
            and compute_squared_distance(rows, row_indices[index], rows, anchors[label]) == 0
        ):
            anchor_weights[label] += weights[index]
            continue
        coefficient = coefficients[index]
        masses[label] += coefficient
        for t in range(dim):
            shifts[label, t] += coefficient * (rows[i, t] - centers[label, t])

    workspace = np.empty((4, dim))
    for j in range(k):
        anchor, anchor_weight = anchors[j], anchor_weights[j]
        if spherical is not None and spherical:
            _move_on_sphere(centers, j, shifts, masses[j], rows, anchor, anchor_weight, relaxation, workspace)
            continue
        if masses[j] > 0:
            for t in range(dim):
                centers[j, t] += relaxation * (shifts[j, t] / masses[j])
        if anchor_weight > 0:  # the proximal step of the anchor's term
            threshold = relaxation * anchor_weight
            gradient = masses[j] * np.sqrt(compute_squared_distance(centers, j, rows, anchor))
            shrinkage = 1 - threshold / gradient if gradient > threshold else 0.0
            for t in range(dim):
                centers[j, t] = rows[anchor, t] + shrinkage * (centers[j, t] - rows[anchor, t])


@kernel
def _move_on_sphere(
    centers: np.ndarray,
    j: int,
    shifts: np.ndarray,
    mass: float,
    rows: np.ndarray,
    anchor: int,
    anchor_weight: float,
    relaxation: float,
    workspace: np.ndarray,
) -> None:
    """Move centre `j` to the surrogate's minimum on the sphere, or beyond it if the surrogate still decreases.

    Normalizing the Euclidean step would not do. The mean lies inside the sphere, far inside in high dimension,
    and a lengthened step towards it passes the origin and reverses the centre.
    """
    dim = centers.shape[1]
    direction, minimum, relaxed, current = 0, 1, 2, 3  # rows of the workspace
    for t in range(dim):
        workspace[current, t] = centers[j, t]
        workspace[direction, t] = centers[j, t] + shifts[j, t] / mass if mass > 0 else 0.0
    # For a unit vector c, mass * |c - mean|² equals mass * |mean| * |c - direction|² plus a constant.
    mass *= _normalize_row(workspace, direction)
    if mass == 0 and anchor_weight == 0:
        return

    direction_share, anchor_share = 1.0, 0.0
    if anchor_weight > 0:
        chord = math.sqrt(compute_squared_distance(workspace, direction, rows, anchor))
        separation = 2 * math.asin(min(chord / 2, 1.0))
        angle = _find_optimal_angle(separation, mass, anchor_weight)
        if angle == 0:
            for t in range(dim):
                centers[j, t] = rows[anchor, t]
            return
        # Spherical linear interpolation, up to the scale that normalization removes.
        direction_share, anchor_share = (
            math.sin(angle) / separation,
            math.sin(separation - angle) / separation,
        )
    for t in range(dim):
        workspace[minimum, t] = direction_share * workspace[direction, t] + anchor_share * rows[anchor, t]
    if _normalize_row(workspace, minimum) == 0:  # the direction is antipodal to the anchor
        return
    for t in range(dim):
        workspace[relaxed, t] = workspace[minimum, t] + (relaxation - 1) * (
            workspace[minimum, t] - centers[j, t]
        )
    _normalize_row(workspace, relaxed)

    increase = 0.0  # of the surrogate, from the current centre to the relaxed one
    for row, sign in ((relaxed, 1.0), (current, -1.0)):
        increase += sign * mass / 2 * compute_squared_distance(workspace, row, workspace, direction)
        increase += sign * anchor_weight * math.sqrt(compute_squared_distance(workspace, row, rows, anchor))
    selected = relaxed if increase < 0 else minimum
    for t in range(dim):
        centers[j, t] = workspace[selected, t]


@kernel
def _find_optimal_angle(separation: float, mass: float, anchor_weight: float) -> float:
    """Return the angle from the anchor that minimizes the surrogate on the arc towards the mean direction.

    `separation` is the length of that arc. At angle a, the surrogate is
    2 * mass * sin²((separation - a) / 2) + 2 * anchor_weight * sin(a / 2). Its local minima are at 0 and at
    the largest root of mass * sin(separation - a) = anchor_weight * cos(a / 2), to which the iteration descends.
    """
    angle = separation
    for _ in range(MAX_ANGLE_ITERATIONS):
        slope = anchor_weight * math.cos(angle / 2)
        if slope >= mass:
            return 0.0
        previous_angle, angle = angle, separation - math.asin(slope / mass)
        if angle <= 0:
            return 0.0
        if previous_angle - angle <= 1e-14 * angle:
            break
    at_root = mass * math.sin((separation - angle) / 2) ** 2 + anchor_weight * math.sin(angle / 2)
    return angle if at_root < mass * math.sin(separation / 2) ** 2 else 0.0


@kernel
def _normalize_row(rows: np.ndarray, i: int) -> float:
    """Scale row `i` to unit length and return its former norm, or return 0 if it has no usable direction."""
    squared_norm = 0.0
    for t in range(rows.shape[1]):
        squared_norm += rows[i, t] ** 2
    if squared_norm <= MIN_SQUARED_NORM:
        return 0.0
    norm = math.sqrt(squared_norm)
    for t in range(rows.shape[1]):
        rows[i, t] /= norm
    return norm


@kernel
def normalize_rows(rows: np.ndarray) -> None:
    """Scale the (k, dim) `rows` to unit length in place. A row near zero becomes the first basis vector."""
    for i in range(len(rows)):
        if _normalize_row(rows, i) == 0:
            for t in range(rows.shape[1]):
                rows[i, t] = t == 0


def update_centers_geodesic(
    rows: np.ndarray,
    row_indices: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    centers: np.ndarray,
    power: int,
    relaxation: float,
) -> None:
    """Update unit `centers` in place, without raising any cluster's cost in great-circle distance.

    The parameters are those of `update_centers`, and no label may be negative. The Euclidean step is taken in
    each centre's tangent plane. That plane preserves distances from the centre, and overstates all others
    because the sphere's curvature is positive, so the cost in the plane is itself a valid surrogate.
    """
    tangents, angles = _map_to_tangent_planes(rows, row_indices, centers, labels)
    steps = np.zeros(centers.shape)
    update_centers(tangents, np.arange(len(angles)), weights, labels, angles, steps, power, None, relaxation)
    step_angles = np.linalg.norm(steps, axis=1, keepdims=True)
    moved = np.cos(step_angles) * centers + np.sinc(step_angles / np.pi) * steps
    normalize_rows(moved)
    np.copyto(centers, moved, where=step_angles > 0)


@kernel
def _map_to_tangent_planes(
    rows: np.ndarray, row_indices: np.ndarray, centers: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logarithmic map of each of `rows[row_indices]` at its centre, and its angle from the centre."""
    tangents, angles = np.empty((len(row_indices), rows.shape[1])), np.empty(len(row_indices))
    for index in range(len(row_indices)):
        i, j = row_indices[index], labels[index]
        squared_chord, squared_norm = compute_squared_distance(rows, i, centers, j), 0.0
        angles[index] = 2 * math.asin(min(math.sqrt(squared_chord) / 2, 1.0))
        for t in range(rows.shape[1]):
            # x - (x·c) c, in a form that keeps its precision at small angles.
            tangents[index, t] = rows[i, t] - centers[j, t] + squared_chord / 2 * centers[j, t]
            squared_norm += tangents[index, t] ** 2
        is_defined = squared_norm > MIN_SQUARED_NORM * squared_chord  # not the centre or its antipode
        scale = angles[index] / math.sqrt(squared_norm) if is_defined else 0.0
        for t in range(rows.shape[1]):
            tangents[index, t] *= scale
    return tangents, angles
