"""The two-dimensional scene that the live page draws."""

import msgspec
import numpy as np

from sketches import Coreset
from sketches.geography import find_geographic_columns
from sketches.plotting.colours import get_cluster_colour
from sketches.plotting.layout import Dots, Layout, compute_layout, pad_box
from sketches.plotting.projection import PlaneProjector
from streamproc.protocol import Clustering
from streamproc.results import result_of


class Scene(msgspec.Struct, frozen=True):
    dots: list[list[float]]  # x and y of the coreset's points
    cluster_indices: list[int]  # for each dot, an index into the clustering's `clusters`
    weights: list[float]  # for each dot, in multiples of the mean
    centers: list[list[float]]
    colours: list[str]  # one for each cluster
    inlier_box: list[list[float]]  # the lower and upper corners of the default view, which excludes outliers
    full_box: list[list[float]]  # the corners of a view that includes every point
    axis_names: tuple[str, str]
    aspect: float | None  # as in `ProjectedPoints`
    geographic: bool  # whether x and y are longitude and latitude


class SceneBuilder:
    """Builds successive scenes of one stream, keeping the viewport while it still fits. Not thread-safe."""

    def __init__(self) -> None:
        self._projector = PlaneProjector()
        self._viewport: np.ndarray | None = None

    def build_scene(self, clustering: Clustering, coreset: Coreset | None) -> Scene | None:
        """Return the scene of the centres and of `coreset`, if given, or None if there are no clusters."""
        if not clustering.clusters:
            return None
        dots = None if coreset is None else Dots(coreset.stored_points, coreset.weights, coreset.groups)
        layout = compute_layout(result_of(clustering), dots, self._projector)
        degree_columns = _find_degree_columns(clustering, layout)
        axes = degree_columns or [0, 1]
        return Scene(
            dots=layout.dots[:, axes].tolist(),
            cluster_indices=layout.cluster_indices.tolist(),
            weights=layout.weights.round(2).tolist(),
            centers=layout.centers[:, axes].tolist(),
            colours=[get_cluster_colour(cluster.id) for cluster in clustering.clusters],
            inlier_box=self._update_viewport(layout.inlier_box[:, axes]).tolist(),
            full_box=pad_box(layout.full_box[:, axes]).tolist(),
            axis_names=layout.axis_names,
            aspect=layout.aspect,
            geographic=degree_columns is not None,
        )

    def _update_viewport(self, required_box: np.ndarray) -> np.ndarray:
        """Keep the viewport if it contains `required_box` and is not much larger."""
        current, padded = self._viewport, pad_box(required_box)
        if (
            current is not None
            and (current[0] <= required_box[0]).all()
            and (required_box[1] <= current[1]).all()
            and (padded[1] - padded[0] > 0.6 * (current[1] - current[0])).all()
        ):
            return current
        self._viewport = padded
        return padded


def _find_degree_columns(clustering: Clustering, layout: Layout) -> list[int] | None:
    """Return the indices of longitude and latitude in `layout`, or None if it is not geographic."""
    if clustering.metric == "haversine":
        return [0, 1]
    if clustering.metric != "euclidean" or len(clustering.columns) != 2:
        return None
    indices = list(find_geographic_columns(clustering.columns) or ())
    # Columns with these names may also hold projected coordinates.
    return indices if indices and (np.abs(layout.inlier_box[:, indices]) <= (360, 90)).all() else None
