"""A clustering as a GeoJSON layer (RFC 7946), with one point for each centre and each outlier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sketches.geography import find_geographic_columns, is_latitude_first
from sketches.plotting.colours import get_cluster_colour
from streamproc.errors import UserError
from streamproc.protocol import Clustering


def find_coordinate_columns(metric: str, columns: Sequence[str]) -> tuple[int, int]:
    """Return the indices of longitude and latitude in a point with these column names.

    Raises:
        UserError: The metric is not haversine, and the names do not identify both axes.
    """
    if metric == "haversine":
        return (1, 0) if is_latitude_first(columns) else (0, 1)
    if (indices := find_geographic_columns(columns)) is None:
        raise UserError(
            "GeoJSON needs longitude and latitude; use the haversine metric, or name the columns lon and lat"
        )
    return indices


def write_geojson(path: str | Path, clustering: Clustering) -> None:
    """Write the centres and outliers of `clustering` to `path`.

    Raises:
        UserError: The centres are not geographic coordinates, or the file cannot be written.
    """
    indices = find_coordinate_columns(clustering.metric, clustering.columns)
    features = []
    for cluster in clustering.clusters:
        if (geometry := _build_geometry(cluster.center, *indices)) is None:
            raise UserError(
                f"cannot write GeoJSON: the centre of cluster {cluster.id} is not a valid longitude and "
                "latitude in degrees; check the columns"
            )
        properties = msgspec.to_builtins(cluster) | {"marker-color": get_cluster_colour(cluster.id)}
        del properties["center"]
        for name in properties.keys() & {"shares", "share_errors"}:
            properties[name] = dict(zip(clustering.group_names, properties[name], strict=True))
        features.append({"type": "Feature", "geometry": geometry, "properties": properties, "id": cluster.id})
    for outlier in clustering.outliers:
        properties = {
            "outlier": True,
            "weight": outlier.weight,
            "distance": outlier.distance,
            "marker-size": "small",
        }
        if outlier.id is not None:
            properties["id"] = outlier.id
        # Invalid coordinates are a common reason for being an outlier, so they are not an error here.
        if (geometry := _build_geometry(outlier.point, *indices)) is None:
            properties["point"] = outlier.point
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    try:
        Path(path).write_bytes(
            msgspec.json.encode({"type": "FeatureCollection", "features": features}) + b"\n"
        )
    except OSError as error:
        raise UserError(f"cannot write GeoJSON to {path}: {error.strerror}; choose another path") from None


def _build_geometry(point: list[float], longitude_index: int, latitude_index: int) -> dict[str, Any] | None:
    """Return a Point geometry, or None if the coordinates are out of range."""
    if len(point) <= max(longitude_index, latitude_index):
        return None
    longitude, latitude = point[longitude_index], point[latitude_index]
    if abs(longitude) > 360 or abs(latitude) > 90:
        return None
    if abs(longitude) > 180:
        longitude = (longitude + 180) % 360 - 180
    return {"type": "Point", "coordinates": [longitude, latitude]}
