import contextlib

import mmh3
import numpy as np
import pyarrow as pa
import pytest

from sketches import Sketch
from sketches.errors import CorruptDataError
from tests.sketch.helpers import build_sketch, generate_blobs


@pytest.fixture(scope="module")
def data():
    return build_sketch(
        generate_blobs(np.random.default_rng(0), 20_000, 2), dtype="float32", max_k=10
    ).to_bytes()


def test_saved_sketch_loads_with_its_settings(tmp_path):
    sketch = build_sketch([[1, 2], [3, 4]], ["a", "b"], delta=9, seed=2**64 - 1, max_k=33, origin=[0.1, 2])
    sketch.save(tmp_path / "file")
    loaded = Sketch.load(tmp_path / "file")
    assert (loaded.settings, len(loaded)) == (sketch.settings, 2)
    assert loaded == sketch
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("length", [0, 5, 20, 1_000, -1])
def test_truncated_file_is_reported_by_path(tmp_path, data, length):
    (tmp_path / "cut").write_bytes(data[:length])
    with pytest.raises(CorruptDataError, match="cut: the sketch is truncated"):
        Sketch.load(tmp_path / "cut")


def test_invalid_bytes_are_rejected(data):
    with pytest.raises(CorruptDataError, match="not a sketch"):
        Sketch.from_bytes(b"x,y\n1,2\n")
    with pytest.raises(CorruptDataError, match="version 9"):
        Sketch.from_bytes(data[:8] + b"\x09" + data[9:])
    with pytest.raises(CorruptDataError, match="checksum"):
        Sketch.from_bytes(data[:999] + bytes([data[999] ^ 1]) + data[1000:])


def test_corruption_with_a_valid_checksum_never_crashes(data):
    rng = np.random.default_rng(1)
    loaded_count = 0
    for _ in range(100):
        body = bytearray(data[:-16])
        body[int(np.exp(rng.uniform(np.log(18), np.log(len(body)))))] ^= 1 << int(rng.integers(8))
        with contextlib.suppress(CorruptDataError):
            coreset = Sketch.from_bytes(bytes(body) + mmh3.mmh3_x64_128_digest(body)).coreset()
            assert np.isfinite(coreset.weights).all()
            loaded_count += 1
    assert 0 < loaded_count < 100


@pytest.mark.parametrize(("n", "dim"), [(100, 2), (8_000, 256), (32_000, 256)])
def test_small_or_wide_data_has_little_memory_overhead(n, dim):
    X = generate_blobs(np.random.default_rng(2), n, dim).astype(np.float32)
    sketch = build_sketch(X, np.arange(n), dtype="float32")
    assert max(sketch.nbytes, len(sketch.to_bytes())) < 1.5 * X.nbytes + 8e6


def test_frame_column_names_are_saved():
    frame = pa.table({"x": [1.0, 2.0], "y": [3.0, 4.0]})
    sketch = Sketch(2)
    sketch.insert(frame)
    loaded = Sketch.from_bytes(sketch.to_bytes())
    loaded.delete(frame.select(["y", "x"]))
    assert loaded == Sketch(2)
    assert (Sketch(2) + loaded).columns == ("x", "y")
