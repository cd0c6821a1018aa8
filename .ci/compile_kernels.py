"""Fill the disk cache with the kernels that most tests use."""

import numpy as np

from sketches import KeyedSketch, Sketch, SketchTable

X = np.random.default_rng(0).normal(size=(40_000, 2))
IDS = np.arange(len(X))

for dtype in ("float64", "float32"):
    sketch = Sketch(2, dtype=dtype)
    sketch.insert(X.round(1))
    sketch.insert(X, ids=IDS)
    result = sketch.cluster(8)
    sketch.insert(X / 2, ids=list(map(str, IDS)))
    (sketch + sketch).cluster(8, previous=result).predict(X.astype(dtype))
sketch.cluster(40)
with SketchTable(2) as table:
    table.upsert(IDS, X)
keyed = KeyedSketch(2)
keyed.insert(X[:100], keys=IDS[:100] % 2)
keyed.cluster(2)
