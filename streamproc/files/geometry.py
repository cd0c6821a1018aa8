"""Point geometries in WKT, WKB and GeoJSON. Shapely parses them, and is imported only if a file has some."""

import re
from collections.abc import Sequence

import numpy as np

_TYPES = "(?:multi)?(?:point|linestring|polygon)|geometrycollection"
_WKT = re.compile(rf"\s*(?:srid=\d+;)?(?:{_TYPES}) ?(?:z|m|zm)? ?(?:\(\s*[-+.\d(a-z]|empty)", re.IGNORECASE)
_SRID_PREFIX = re.compile(r"^\s*srid=\d+;", re.IGNORECASE)
_HEX_WKB = re.compile(r"(?:\\x|0x)?(0[01][0-9a-fA-F]{40,})")
_GEOJSON = re.compile(rf"""\s*\{{.*["']type["']: ?["'](?:{_TYPES})["']""", re.IGNORECASE | re.DOTALL)
_POINT_TYPE_ID = 0
# A longer value is not a point, and is never parsed: GEOS overflows the stack on deeply nested collections.
_MAX_POINT_LENGTH = 1024


def is_geometry_column(samples: Sequence[object]) -> bool:
    """Return whether most of the first `samples` are geometries of any type."""
    values = samples[:20]
    candidates = [value for value in values if _has_geometry_prefix(value)]
    if 2 * len(candidates) <= len(values):
        return False
    parsed_count = sum(geometry is not None for geometry in _parse_geometries(candidates))
    return 2 * (parsed_count + sum(map(_is_too_long, candidates))) > len(values)


def parse_points(values: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
    """Parse geometries that should be points.

    Returns:
        The x, y and z of each value, shape (n, 3), with NaN for an absent coordinate or an empty point; and a
        mask, shape (n,), of the values that are not None and are not points.
    """
    import shapely

    geometries = _parse_geometries(values)
    is_point = shapely.get_type_id(geometries) == _POINT_TYPE_ID
    coordinates, rows = shapely.get_coordinates(geometries[is_point], include_z=True, return_index=True)
    X = np.full((len(values), 3), np.nan)
    X[np.flatnonzero(is_point)[rows]] = coordinates
    return X, ~is_point & np.array([value is not None for value in values], bool)


def infer_point_dim(X: np.ndarray, expected_dim: int | None) -> int:
    """Return how many coordinates to use of the sampled points `X`, shape (n, 3).

    Altitude is dropped from longitude and latitude, because it has another unit, unless `expected_dim` is 3.
    """
    if np.isnan(X[:, 2]).all() or expected_dim == 2:
        return 2
    return 3 if expected_dim == 3 or (np.abs(X[:, :2]) > (360, 90)).any() else 2


def _has_geometry_prefix(value: object) -> bool:
    if isinstance(value, bytes):
        return len(value) >= 21 and value[0] in (0, 1)
    return isinstance(value, str) and any(pattern.match(value) for pattern in (_WKT, _HEX_WKB, _GEOJSON))


def _is_too_long(value: object) -> bool:
    return isinstance(value, str | bytes) and len(value) > _MAX_POINT_LENGTH


def _parse_geometries(values: Sequence[object]) -> np.ndarray:
    """Return Shapely geometries, shape (n,), with None for each value that is missing, invalid or too long."""
    import shapely

    wkt, wkb, geojson = (np.full(len(values), None) for _ in range(3))
    for row, value in enumerate(values):
        if _is_too_long(value):
            continue
        if isinstance(value, bytes):
            wkb[row] = value
        elif not isinstance(value, str) or not value.isascii():
            continue
        elif match := _HEX_WKB.fullmatch(value := value.strip()):
            wkb[row] = match[1]
        elif value.startswith("{"):
            geojson[row] = value.replace("'", '"')  # pandas writes a dict with single quotes
        elif _WKT.match(value):
            wkt[row] = _SRID_PREFIX.sub("", value)
    geometries = np.full(len(values), None)
    for parse, encoded in ((shapely.from_wkt, wkt), (shapely.from_wkb, wkb), (shapely.from_geojson, geojson)):
        is_present = encoded.astype(bool)
        with np.errstate(all="ignore"):
            geometries[is_present] = parse(encoded[is_present], on_invalid="ignore")
    return geometries
