"""The file format of a keyed sketch. Never rewrite the frozen sample: add one for a new version."""

import gzip
import pickle
from pathlib import Path

import mmh3
import numpy as np
import pytest

from sketches import KeyedSketch, Sketch
from sketches.errors import CorruptDataError

SAMPLE_PATH = Path(__file__).parent.parent / "formats/samples/keyed-sketch-1.gz"


def apply_sample_rows(keyed, sign):
    """Cover each combination of a block's optional lanes, and a key that is stored as a `Sketch`."""
    rows = np.arange(270_000)
    keyed.update(np.stack([rows % 3, rows % 5], axis=1), sign, rows, keys="large")
    keyed.update([[1, 2], [3, 4]], sign, keys="")
    keyed.update([[1, 2], [3, 4]], sign, [17, "order-1"], keys="Köln")
    keyed.update([[1, 2], [1, 2]], sign, keys="repeated")
    keyed.update([[5, 6]], -sign, [1], keys="unmatched")


def create_sample():
    keyed = KeyedSketch(2, dtype="float32", max_k=10, columns=["x", "y"])
    apply_sample_rows(keyed, 1)
    return keyed


def test_frozen_sample_loads_completely():
    data = gzip.decompress(SAMPLE_PATH.read_bytes())
    stored = KeyedSketch.from_bytes(data)
    assert b"SPSKETCH" in data
    assert stored.to_bytes() == create_sample().to_bytes() == data
    assert stored.get_counts() == {"": 2, "Köln": 2, "large": 270_000, "repeated": 2, "unmatched": -1}
    assert not stored.coreset("large").exact
    apply_sample_rows(stored, -1)
    assert (stored.keys(), stored.nbytes) == ([], 0)


@pytest.mark.parametrize("row_count", [0, 3])
def test_saved_file_is_private_and_round_trips(tmp_path, row_count):
    keyed, path = KeyedSketch(1), tmp_path / "keyed.sketch"
    keyed.insert(np.arange(row_count), keys=["a", "b", "a"][:row_count])
    keyed.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert KeyedSketch.load(path) == pickle.loads(pickle.dumps(keyed)) == keyed
    with pytest.raises(CorruptDataError, match=r"use KeyedSketch\.load"):
        Sketch.load(path)
    with pytest.raises(CorruptDataError, match=r"use Sketch\.load"):
        KeyedSketch.from_bytes(Sketch(1).to_bytes())


def test_corrupt_bytes_raise_or_load_consistently():
    keyed = KeyedSketch(1)
    keyed.update([1, 2, 3, 3], [1, 1, -1, -1], [1, 2, None, None], keys=["a", "a", "b", "b"])
    data = keyed.to_bytes()
    for index in range(len(data) - 16):
        for mask in (1, 128):
            body = bytearray(data[:-16])
            body[index] ^= mask
            for corrupt in (data[:index], bytes(body) + data[-16:]):
                with pytest.raises(CorruptDataError):
                    KeyedSketch.from_bytes(corrupt)
            try:  # with a valid checksum, only the structural checks remain
                loaded = KeyedSketch.from_bytes(bytes(body) + mmh3.mmh3_x64_128_digest(bytes(body)))
            except CorruptDataError:
                continue
            assert not len(loaded - loaded)
