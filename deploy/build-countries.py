"""Rebuild the live page's base map from Natural Earth's 1:50m countries (version 4.1.0, public domain).

The input is the TopoJSON edition of that data in the npm package world-atlas 2.0.2:

    npm pack world-atlas@2.0.2 && tar xf world-atlas-2.0.2.tgz
    python deploy/build-countries.py package/countries-50m.json
"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import shapely
from shapely.affinity import translate

from streamproc.views import COUNTRIES_PATH

TOLERANCE_DEGREES = 0.02
DECIMALS = 2


def decode_arcs(topology):
    """Return each arc as (n, 2) degrees. Neighbours share an arc, so its simplification leaves no gaps."""
    scale, origin = topology["transform"]["scale"], topology["transform"]["translate"]
    lines = (shapely.LineString(np.cumsum(arc, axis=0) * scale + origin) for arc in topology["arcs"])
    return [shapely.get_coordinates(line.simplify(TOLERANCE_DEGREES)) for line in lines]


def build_ring(arcs, arc_indices):
    """Return the area inside a ring on the sphere, as planar polygons that are cut at the antimeridian."""
    points = np.concatenate([arcs[index] if index >= 0 else arcs[~index][::-1] for index in arc_indices])
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    if abs(points[0, 0] - points[-1, 0]) > 180:  # the ring encloses the South Pole
        points = np.concatenate([points, [[points[-1, 0], -90], [points[0, 0], -90]]])
    area = shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)
    world = shapely.box(-180, -90, 180, 90)
    return shapely.union_all([translate(area, shift) & world for shift in (-360, 0, 360)])


def build_feature(arcs, country):
    polygons = country["arcs"] if country["type"] == "MultiPolygon" else [country["arcs"]]
    area = shapely.Polygon()
    for rings in polygons:
        # The even-odd rule subtracts holes, and also handles Antarctica, whose first ring is the pole.
        for ring in rings:
            area ^= build_ring(arcs, ring).buffer(0)
    parts = shapely.get_parts(shapely.set_precision(area, 10**-DECIMALS))
    geometry = shapely.transform(shapely.MultiPolygon(list(parts)), lambda points: points.round(DECIMALS))
    return {"type": "Feature", "properties": country["properties"], "geometry": geometry.__geo_interface__}


def main():
    topology = json.loads(Path(sys.argv[1]).read_bytes())
    arcs = decode_arcs(topology)
    features = [build_feature(arcs, country) for country in topology["objects"]["countries"]["geometries"]]
    text = json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":"))
    COUNTRIES_PATH.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
