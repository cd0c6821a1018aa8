"""Each example at a small size, on real Kafka."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from sklearn.metrics import adjusted_rand_score

from sketches import Sketch
from streamproc.admin.export import build_merged_sketch
from streamproc.config import load_config
from tests.debezium.test_crashes import require_servers

pytestmark = pytest.mark.kafka


def test_depots_respect_capacity(run_example):
    output_directory = run_example("examples/depots/run.sh", "36000")
    depots = json.loads((output_directory / "depots.json").read_text())
    assert (depots["points"], depots["metric"], depots["exact"]) == (27_000, "haversine", False)
    assigned = pd.read_csv(output_directory / "assigned.csv")
    assert assigned["id"].tolist() == pd.read_csv(output_directory / "open.csv")["order_id"].tolist()
    loads = assigned["cluster"].value_counts()
    assert (len(loads), loads.sum()) == (8, 27_000) and 3800 < loads.max() <= 4000
    assert assigned["distance"].sum() == pytest.approx(depots["cost"], rel=0.05)
    assert len(json.loads((output_directory / "depots.geojson").read_text())["features"]) == 8
    coloured = np.ptp(imread(output_directory / "map.png")[..., :3], axis=2) > 0.1
    assert coloured.mean() > 0.01  # the centres alone colour a tenth of that


def test_segments_exclude_deleted_customers(run_example):
    require_servers()
    output_directory = run_example("python", "-m", "examples.segments.run", "--customers", "2200", "--broker")
    customers, segments = (
        pd.read_csv(output_directory / "customers.csv"),
        pd.read_csv(output_directory / "segments.csv"),
    )
    assert len(customers) == 2000 and (customers["customer_id"] % 11).all()
    assert segments["id"].tolist() == customers["customer_id"].tolist()
    assert adjusted_rand_score(customers["customer_id"] % 4, segments["cluster"]) > 0.9

    # The worker's own sketch is what it would be had the erased customers never existed.
    config = load_config(output_directory / "streamproc.toml")
    expected = Sketch(**config.get_sketch_options())
    expected.insert(customers[list(config.points.columns)].to_numpy(), ids=segments["id"].to_numpy())
    assert build_merged_sketch(config, catch_up=False).sketch.to_bytes() == expected.to_bytes()


def test_labels_recover_the_generated_topics(run_example):
    output_directory = run_example(
        "python", "-m", "examples.topics.run", "--documents", "6000", "--dim", "64", "--broker"
    )
    labels = pd.read_csv(output_directory / "labels.csv").set_index("id")
    assert set(labels.index) == {f"doc{number}" for number in range(6000) if number % 10 != 1}
    assert adjusted_rand_score(labels["true_topic"], labels["cluster"]) > 0.95
