"""`assign` meets a clustering's size bounds exactly, which the labelling rule alone does not."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment

from sketches.constraints import rebalancing
from streamproc.files import blocks
from streamproc.protocol import Applied
from tests.labels.test_assign import save_clustering

CENTERS = np.array([(0, 0), (3, 0), (0, 3), (40, 40)])
X = np.random.default_rng(0).normal(0.5, 1.5, (600, 2))


def run_assign(run, frame, **bounds):
    fields = {name: bounds.pop(name) for name in set(bounds) - {"min_size", "max_size"}}
    save_clustering(CENTERS.tolist(), constraints=Applied(**bounds), **{"label_offsets": [[0] * 4]} | fields)
    saved = json.loads(Path("saved.json").read_text())
    Path("saved.json").write_text(json.dumps(saved | {"points": len(X)}))
    frame.to_csv("in.csv", index=False)
    result = run("assign in.csv --clustering saved.json")
    return pd.read_csv(io.StringIO(result.stdout)), result.stderr


def build_frame(rows=X, **extra_columns):
    return pd.DataFrame(rows, columns=["x", "y"]).assign(**extra_columns)


def test_labels_are_optimal_within_max_size(run, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    labels, _ = run_assign(run, build_frame(np.insert(X, 5, np.nan, axis=0), id=range(601)), max_size=170.5)
    assert labels["problem"].dropna().to_dict() == {5: "missing value"}
    labels = labels.drop(5)
    assert labels["cluster"].value_counts().max() == 170
    assigned_centers = CENTERS[labels["cluster"].astype(int) - 7]
    assert np.allclose(labels["distance"], np.linalg.norm(X - assigned_centers, axis=1))
    costs = np.linalg.norm(X[:, None] - CENTERS, axis=2).repeat(170, axis=1)
    assert labels["distance"].sum() == pytest.approx(costs[linear_sum_assignment(costs)].sum())


def test_boundary_rows_of_large_file_give_same_labels(run, monkeypatch):
    expected_labels, _ = run_assign(run, build_frame(), max_size=310)
    monkeypatch.setattr(rebalancing, "MAX_PAIRS", 400)
    actual_labels, notes = run_assign(run, build_frame(), max_size=310)
    assert (
        "Moved" in notes
        and actual_labels.equals(expected_labels)
        and actual_labels["cluster"].value_counts().max() == 310
    )


def test_identical_rows_are_divided(run):
    labels, _ = run_assign(run, build_frame(X * 0), max_size=150)
    assert labels["cluster"].value_counts().tolist() == [150] * 4


def test_bounds_apply_to_weights(run):
    weights = np.random.default_rng(1).uniform(0, 9, len(X))
    labels, _ = run_assign(run, build_frame(w=weights), max_size=750, min_size=500, weight="w")
    loads = np.bincount(labels["cluster"] - 7, weights)
    assert 500 <= loads.min() <= loads.max() <= 750


def test_group_offsets_are_respected(run):
    rule = {"label_offsets": [[0, 99, 0, 0], [0, 0, 99, 0]], "group_names": ["a", "b"], "group_column": "g"}
    labels, _ = run_assign(run, build_frame(g=["a", "b"] * 300), max_size=210, **rule)
    assert labels["cluster"].value_counts().max() == 210
    assert 8 not in set(labels["cluster"][::2]) and 9 not in set(labels["cluster"][1::2])


def test_min_size_applies_only_to_complete_file(run):
    assert run_assign(run, build_frame(), min_size=20)[0]["cluster"].value_counts()[10] == 20
    assert 10 not in set(run_assign(run, build_frame(X[:100]), min_size=20)[0]["cluster"])


@pytest.mark.parametrize(
    ("extra_columns", "expected_note"), [({}, "could not be fitted"), ({"op": "delete"}, "deletes")]
)
def test_unmet_bounds_are_reported(run, extra_columns, expected_note):
    labels, notes = run_assign(run, build_frame(**extra_columns), max_size=100)
    assert len(labels) == 600 and expected_note in notes
