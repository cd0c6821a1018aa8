"""Drawing of a clustering with Matplotlib, which is imported on first use."""

from typing import TYPE_CHECKING

import numpy as np

from sketches.plotting.colours import get_cluster_colour
from sketches.plotting.layout import Clusters, Dots, Layout, compute_layout, pad_box
from sketches.plotting.projection import PlaneProjector

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_INCHES = (9.0, 6.0)
MAX_ID_LABELS = 60  # more labels would cover the points
# Dollar signs in a column name must not be parsed as mathematical notation.
PLAIN_TEXT = {"parse_math": False, "usetex": False}


def draw_clusters(clusters: Clusters, dots: Dots | None, axes: Axes | None) -> Axes:
    """Draw the centres of `clusters` over `dots`, on `axes` or on a new pyplot figure, and return the axes."""
    if axes is None:
        from matplotlib import pyplot

        _, axes = pyplot.subplots(figsize=FIGURE_INCHES, layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    if not len(clusters.ids):
        axes.set_axis_off()
        axes.text(0.5, 0.5, "No live points", ha="center")
        return axes
    layout = compute_layout(clusters, dots, PlaneProjector())
    low, high = _compute_axis_limits(layout)
    _draw_points(axes, layout, clusters.ids.tolist(), low + 0.05 * (high - low), high - 0.05 * (high - low))
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_xlabel(layout.axis_names[0]).set(**PLAIN_TEXT)
    axes.set_ylabel(layout.axis_names[1]).set(**PLAIN_TEXT)
    if layout.aspect:
        axes.set_aspect(layout.aspect)
    else:
        axes.set_yticks([])
    if clusters.space.metric == "haversine":
        axes.xaxis.set_major_formatter(lambda x, _position: f"{(x + 180) % 360 - 180:.7g}°")
        axes.yaxis.set_major_formatter(lambda y, _position: f"{y:.7g}°" if abs(y) <= 90 else "")
    return axes


def _draw_points(axes: Axes, layout: Layout, ids: list[int], low: np.ndarray, high: np.ndarray) -> None:
    """Draw the dots and the centres, clipped to the box from `low` to `high`."""
    colours = np.array(list(map(get_cluster_colour, ids)))
    if len(layout.dots):
        x, y = np.clip(layout.dots, low, high).T
        sizes = np.clip(7 * layout.weights, 3, 40)
        axes.scatter(x, y, s=sizes, c=colours[layout.cluster_indices], alpha=0.5, linewidths=0)
    centers = np.clip(layout.centers, low, high)
    is_clipped = (centers != layout.centers).any(axis=1)
    for mask, marker in ((~is_clipped, "o"), (is_clipped, "D")):
        x, y = centers[mask].T
        axes.scatter(x, y, s=70, c=colours[mask], marker=marker, edgecolors="black")
    if len(ids) <= MAX_ID_LABELS:
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.8, "linewidth": 0}
        for id_, center in zip(ids, centers, strict=True):
            axes.annotate(str(id_), tuple(center), (7, 6), textcoords="offset points", size=9, bbox=box)
    if is_clipped.any():
        axes.set_title("◆ beyond the edge", loc="right", size=9)


def _compute_axis_limits(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners of the default view, widened to the figure's aspect ratio."""
    low, high = pad_box(layout.inlier_box)
    if not layout.aspect:
        return low, high
    shape = np.array(FIGURE_INCHES) / (1, layout.aspect)
    half_size = shape * ((high - low) / shape).max() / 2
    return (low + high) / 2 - half_size, (low + high) / 2 + half_size
