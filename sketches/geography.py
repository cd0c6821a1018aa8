"""Recognition of longitude and latitude columns by name. Imports neither NumPy nor Arrow."""

import re
from collections.abc import Sequence

from sketches.errors import InvalidInputError

LONGITUDE_WORDS = frozenset({"lon", "lng", "long", "longitude"})
LATITUDE_WORDS = frozenset({"lat", "latitude"})


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a column name such as `pickup_lat`, `pickupLat` or `pickup.lat`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def find_geographic_columns(columns: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the longitude and the latitude column, or None unless there is one of each."""
    axes = [_identify_axis(name) for name in columns]
    if axes.count("longitude") != 1 or axes.count("latitude") != 1:
        return None
    return axes.index("longitude"), axes.index("latitude")


def is_latitude_first(columns: Sequence[str]) -> bool:
    """Return whether two columns are named in the order latitude, longitude. One known name is sufficient."""
    axes = tuple(_identify_axis(name) for name in columns)
    return axes in (("latitude", "longitude"), ("latitude", None), (None, "longitude"))


def require_longitude_first(metric: str, columns: Sequence[str] | None) -> None:
    """Raise `InvalidInputError` if `metric` is "haversine" and `columns` are named latitude, longitude."""
    if metric == "haversine" and columns and is_latitude_first(columns):
        raise InvalidInputError(
            f"the haversine metric takes longitude, then latitude, but the columns are {list(columns)}: "
            f"select them in the order {list(columns)[::-1]}"
        )


def _identify_axis(name: str) -> str | None:
    """The last matching word decides, so `lat_lng.lng` is a longitude."""
    for word in reversed(split_words(name)):
        if word in LONGITUDE_WORDS:
            return "longitude"
        if word in LATITUDE_WORDS:
            return "latitude"
    return None
