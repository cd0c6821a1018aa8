import json

import numpy as np
import pytest
from matplotlib.image import imread

from sketches import Coreset
from sketches.plotting.colours import get_cluster_colour
from sketches.plotting.layout import MAX_DOTS
from streamproc.errors import UserError
from streamproc.views.countries import find_countries
from streamproc.views.geojson import write_geojson
from streamproc.views.plot import write_plot
from streamproc.views.scene import SceneBuilder
from tests.web.conftest import make_blobs, make_record


def test_map_is_contiguous_across_the_date_line():
    centers = [(178, -17), (-178, -18), (180, -20)]
    points = make_blobs(centers, spread=0.3)
    points[:, 0] = (points[:, 0] + 180) % 360 - 180
    scene = SceneBuilder().build_scene(
        make_record(centers, metric="haversine"), Coreset(points, metric="haversine")
    )
    assert np.ptp(scene.full_box, axis=0)[0] < 10
    assert scene.cluster_indices == [0] * 200 + [1] * 200 + [2] * 200


def test_columns_named_as_degrees_are_drawn_longitude_first():
    def build_scene(center):
        return SceneBuilder().build_scene(make_record([center], columns=["lat", "lng"]), None)

    scene = build_scene((50, -120))
    assert scene.geographic and scene.centers == [[-120, 50]]
    assert not build_scene((5e6, 4e5)).geographic


def test_country_is_found_on_coasts_in_enclaves_and_across_the_date_line():
    centers = np.array([(-74, 40.7), (28.2, -29.6), (190, 66), (-30, 0)])
    assert find_countries(centers) == ["United States of America", "Lesotho", "Russia", ""]


@pytest.mark.parametrize("dim", [2, 16])
def test_outlier_does_not_affect_the_viewport(dim):
    centers = 20 * np.eye(3, dim)
    outlier = np.full((1, dim), 1e7)
    scene = SceneBuilder().build_scene(
        make_record([*centers, *outlier]), Coreset(np.concatenate([make_blobs(centers), outlier]))
    )
    assert np.ptp(scene.inlier_box, axis=0).max() < 60
    assert all(np.linalg.norm(np.subtract(scene.centers[i], scene.centers[i - 1])) > 18 for i in (1, 2))


def test_projection_rotates_only_when_the_data_changes():
    builder, centers = SceneBuilder(), 20 * np.eye(5, 12)
    scenes = [
        builder.build_scene(make_record(centers), Coreset(make_blobs(centers, seed=seed)))
        for seed in range(6)
    ]
    assert all(scene.centers == scenes[0].centers for scene in scenes)
    moved = 20 * np.eye(3, 12, 8)
    after = np.array(builder.build_scene(make_record(moved), Coreset(make_blobs(moved))).centers)
    assert np.linalg.norm(after - np.roll(after, 1, axis=0), axis=1).min() > 25


def test_subsample_is_independent_of_row_order():
    points = make_blobs([(0, 0)], size=3 * MAX_DOTS)
    first, second = (
        SceneBuilder().build_scene(make_record([(0, 0)]), Coreset(rows)).dots
        for rows in (points, points[::-1])
    )
    assert len(first) == MAX_DOTS and sorted(first) == sorted(second)


@pytest.mark.parametrize(("dim", "size"), [(1, 50), (2, 50), (2, 0), (5, 1), (5, 0)])
def test_plot_draws_the_cluster_and_treats_dollar_signs_as_text(tmp_path, dim, size):
    centers = np.ones((1, dim))
    coreset = Coreset(make_blobs(centers, size)) if size else None
    write_plot(tmp_path / "a.png", make_record(centers, [5], columns=[r"$\nonsense{$"] * dim), coreset)
    pixels = (255 * imread(tmp_path / "a.png")[..., :3]).round()
    assert (pixels == list(bytes.fromhex(get_cluster_colour(5)[1:]))).all(axis=2).any()


def test_unwritable_plot_path_is_reported(tmp_path):
    with pytest.raises(UserError, match="cannot write the plot"):
        write_plot(tmp_path / "missing" / "a.png", make_record([]), None)


def test_geojson_is_longitude_then_latitude(tmp_path):
    path = tmp_path / "a.geojson"
    for clustering in (
        make_record([(190, 50)], [7], metric="haversine"),
        make_record([(50, -170)], [7], metric="haversine", columns=["lat", "lon"]),
        make_record([(50, -170)], [7], columns=["Pickup_Lat", "Pickup_Lng"]),
        make_record([(50, -170)], [7], columns=["at.LAT", "pickupLon"]),
    ):
        write_geojson(path, clustering)
        (feature,) = json.loads(path.read_text())["features"]
        assert (feature["id"], feature["geometry"]["coordinates"]) == (7, [-170, 50])
        assert feature["properties"]["size"] == 200
    with pytest.raises(UserError, match="needs longitude and latitude"):
        write_geojson(path, make_record([(1, 2)], columns=["age", "income"]))
