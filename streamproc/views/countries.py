"""The country in which a centre lies, according to the base map."""

import gzip
import json
from functools import cache

import numpy as np
import shapely

from streamproc.views import COUNTRIES_PATH

COAST_TOLERANCE_DEGREES = 0.3  # the outlines are simplified, so a coastal city can lie outside them


def find_countries(coordinates: np.ndarray) -> list[str]:
    """Return the country of each row of (n, 2) longitudes and latitudes, or "" for one at sea."""
    tree, names = _load_countries()
    points = shapely.points((coordinates[:, 0] + 180) % 360 - 180, coordinates[:, 1])
    point_indices, polygon_indices = tree.query_nearest(points, COAST_TOLERANCE_DEGREES, all_matches=False)
    countries = np.full(len(points), "", object)
    countries[point_indices] = names[polygon_indices]
    return countries.tolist()


@cache
def _load_countries() -> tuple[shapely.STRtree, np.ndarray]:
    """Return an index of all polygons, and the name of each one's country."""
    features = json.loads(gzip.decompress(COUNTRIES_PATH.read_bytes()))["features"]
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    polygons, feature_indices = shapely.get_parts(geometries, return_index=True)
    names = np.array([feature["properties"]["name"] for feature in features], object)
    return shapely.STRtree(polygons), names[feature_indices]
