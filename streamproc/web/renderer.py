"""The views that the live page draws. They are CPU-intensive, so none is built on the event loop."""

import copy
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from sketches import Coreset
from sketches.plotting.colours import get_cluster_colour
from streamproc.drift_records import Drift
from streamproc.monitoring.monitor import ClusteringHistory, Monitor
from streamproc.protocol import Cluster, Clustering
from streamproc.views.countries import find_countries
from streamproc.views.scene import SceneBuilder

MAX_VIEWED_KEYS = 32
MAX_COORDINATE_COLUMNS = 8


class ViewRenderer:
    """Encodes views as JSON. Calls must not overlap."""

    def __init__(self) -> None:
        # A builder keeps a sequence's viewport steady from one clustering to the next.
        self._get_scene_builder = lru_cache(MAX_VIEWED_KEYS)(lambda _key: SceneBuilder())
        self._cached_history: ClusteringHistory | None = None
        self._cached_view = b""

    def render_latest(self, monitor: Monitor, history: ClusteringHistory) -> bytes:
        """Return the view of `history`, which is the latest in `monitor`. All viewers share one rendering."""
        if history is not self._cached_history:
            clustering = history.clustering
            builder = self._get_scene_builder(clustering.key)
            view = _build_view(clustering, monitor.load_coreset(clustering.key), builder)
            changes = [(time, change, get_cluster_colour(change.cluster)) for time, change in history.changes]
            self._cached_view = msgspec.json.encode(view | {"costs": history.costs, "changes": changes})
            self._cached_history = history
        return self._cached_view

    def render_snapshot(self, clustering: Clustering, coreset: Coreset | None) -> bytes:
        """Return the view of an answer or of a past clustering."""
        # The copy starts from the live view's projection and leaves it unchanged.
        builder = copy.deepcopy(self._get_scene_builder(clustering.key))
        return msgspec.json.encode(_build_view(clustering, coreset, builder))


def _build_view(clustering: Clustering, coreset: Coreset | None, builder: SceneBuilder) -> dict[str, Any]:
    """Point ids are sent as text, because JavaScript rounds integers above 2**53."""
    scene = builder.build_scene(clustering, coreset)
    return {
        # Only the fields that the page shows are kept, because a record of embeddings takes megabytes.
        "clustering": replace(
            clustering, clusters=[], outliers=[], label_offsets=None, label_ties=[], drift=None
        ),
        "drift": clustering.drift and _convert_drift_ids(clustering.drift),
        "clusters": [_describe_cluster(cluster) for cluster in clustering.clusters],
        "dim": len(clustering.clusters[0].center) if clustering.clusters else 0,
        "countries": find_countries(np.array(scene.centers)) if scene and scene.geographic else None,
        "scene": scene,
    }


def _convert_drift_ids(drift: Drift) -> Drift:
    clusters = [replace(each, example_ids=[*map(str, each.example_ids)]) for each in drift.new_clusters]
    return replace(drift, new_clusters=clusters)


def _describe_cluster(cluster: Cluster) -> dict[str, Any]:
    fields = asdict(cluster) | {"center": cluster.center[:MAX_COORDINATE_COLUMNS]}
    del fields["representative"]
    example_id = fields.pop("representative_id")
    return fields | {"example_id": None if example_id is None else str(example_id)}
