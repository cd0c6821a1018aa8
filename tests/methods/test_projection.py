import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch, SketchTable
from streamproc.batches import build_point_column
from streamproc.config import make_config
from streamproc.embedded import run_embedded
from streamproc.results import result_of
from tests.sketch.helpers import build_sketch

rng = np.random.default_rng(0)
TOPICS = rng.integers(6, size=12_000)
X = (rng.normal(size=(6, 1536))[TOPICS] + rng.standard_normal((12_000, 1536))).astype(np.float32)
OPTIONS = {"dtype": "float32", "project": 64}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_projected_sketch_labels_the_original_vectors(metric):
    sketch = build_sketch(X, metric=metric, **OPTIONS)
    assert sketch.nbytes < X.nbytes / 10
    result = Sketch.from_bytes(sketch.to_bytes()).cluster(6, "k-means")
    labels, distances = result.assign(X)
    assert sum(np.bincount(labels[topic == TOPICS]).max() for topic in range(6)) > 0.99 * len(X)
    assert result.cost == pytest.approx((distances**2).sum(), rel=0.02)
    if metric == "euclidean":
        assert result.cost == pytest.approx(X.size, rel=0.1)  # each coordinate has variance 1


def test_deletion_is_exact_for_any_batching():
    sketch = build_sketch(X[:3_000], **OPTIONS)
    for batch in np.split(np.asfortranarray(X[2_999:0:-1], np.float64), [1, 2, 5, 100, 1_001]):
        sketch.delete(batch)
    assert sketch == build_sketch(X[:1], **OPTIONS)


def test_table_deletes_by_id_and_keeps_complete_points():
    with SketchTable(1536, **OPTIONS) as table:
        table.upsert([1, 2], X[:2])
        table.delete([2])
        table.apply([1], X[2:3], [False], keep=np.ones((1, 1536), bool))
        assert table.sketch == build_sketch(X[:1], [1], **OPTIONS)


def test_published_clustering_labels_like_the_library():
    config = make_config({"name": "p", "points": {"dim": 1536, **OPTIONS}, "clustering": {"k": 6}})
    record = run_embedded(config, [pa.table({"point": build_point_column(X[:500])})])
    assert result_of(record).assign(X[:500])[1].sum() == pytest.approx(record.cost)


@pytest.mark.parametrize("options", [{"project": 9}, {"project": 2, "scale": 2}, {"project": 2, "delta": 5}])
def test_incompatible_options_are_rejected(options):
    with pytest.raises(ValueError, match="project"):
        Sketch(8, **options)
