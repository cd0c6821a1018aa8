"""The refusals of `import` and `restore` that precede any request to Kafka."""

import pytest

from sketches import KeyedSketch, Sketch
from streamproc.admin.importing import load_sketch_file, require_importable
from streamproc.admin.start_offsets import parse_start_position
from streamproc.config import make_config
from streamproc.errors import UserError


def build_config(**settings):
    return make_config({"name": "t", "points": {"columns": ["x", "y"]}, **settings})


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Latest", "latest"), ("0: 5, 1: 7", {0: 5, 1: 7}), ("2020-01-01T01:00:00+01:00", 1_577_836_800_000)],
)
def test_start_position_is_parsed(text, expected):
    assert parse_start_position(text) == expected


@pytest.mark.parametrize("text", ["", "500", "0:1,0:2", "yesterday", "\udcff", "2999-01-01"])
def test_invalid_start_position_is_refused(text):
    with pytest.raises(UserError, match=r"not a position|in the future"):
        parse_start_position(text)


@pytest.mark.parametrize(
    ("sketch", "settings", "message"),
    [
        (Sketch(2, max_k=30, seed=1), {}, "max_k is 30 in the sketch and 20 in the configuration; seed is 1"),
        (Sketch(2, columns=["y", "x"]), {}, r'columns is \["y", "x"\] in the sketch'),
        (KeyedSketch(2), {}, "set key_by"),
        (Sketch(2), {"key_by": "city"}, "build a KeyedSketch"),
        (Sketch(2), {"mode": "table"}, "Import a snapshot"),
    ],
)
def test_sketch_that_does_not_fit_is_refused_by_name(tmp_path, sketch, settings, message):
    sketch.save(path := tmp_path / "history")
    with pytest.raises(UserError, match=message):
        load_sketch_file(build_config(**settings), path)


@pytest.mark.parametrize("columns", [None, ["x", "y"]])
def test_sketch_may_lack_column_names_but_must_be_intact(tmp_path, columns):
    Sketch(2, columns=columns).save(path := tmp_path / "history")
    assert load_sketch_file(build_config(), path) == Sketch(2)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="cannot import"):
        load_sketch_file(build_config(), path)


@pytest.mark.parametrize("mode", ["window", "table"])
def test_points_that_could_not_expire_are_refused(mode):
    with pytest.raises(UserError, match="streamproc produce"):
        require_importable(build_config(mode=mode, window="1h"))
