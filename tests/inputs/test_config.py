import pyarrow as pa
import pytest

from sketches import Sketch
from streamproc.config import load_config, make_config
from streamproc.config_tables import parse_duration
from streamproc.embedded import Ask, run_embedded
from streamproc.errors import ConfigError


def compute_fingerprint(points, **settings):
    return make_config({"name": "a", "points": points, **settings}).compute_fingerprint()


def test_a_full_file(tmp_path):
    path = tmp_path / "streamproc.toml"
    path.write_text(
        'name = "riders"\nshards = 2\n[kafka]\nbootstrap.servers = "127.0.0.1:1"\n"sasl.password" = "hunter2"\n'
        '[points]\ncolumns = ["lon", "lat"]\ndtype = "float32"\nseed = 3\n[clustering]\nevery = "250ms"\n'
    )
    config = load_config(path)
    assert config.topics.events == "riders.events"
    assert config.kafka["bootstrap.servers"] == "127.0.0.1:1"
    assert config.clustering.every_seconds == 0.25
    assert Sketch(**config.get_sketch_options()) == Sketch(dim=2, dtype="float32", seed=3)
    assert "hunter2" not in repr(config)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('name = "a"\n[points]\ndim = 2\ndims = 3', "dims"),
        ('name = "a"\nshard = 2\n[points]\ndim = 2', "shard"),
        ('name = "a b"\n[points]\ndim = 2', "a b"),
        ('name = "a"\n[points]', "dim"),
        ('name = "a"\n[points]\ndim = 3\ncolumns = ["x"]', "dim is 3"),
        ('name = "a"\n[points]\ncolumns = ["id"]', "'id'"),
        ('name = "a"\n[points]\ndim = 2\norigin = [nan, 0]', "origin"),
        ('name = "a"\n[points]\ndim = 2\n[clustering]\nevery = "often"', "often"),
        ('name = "a"\n[points]\nvector = "embedding"', "set dim"),
        ('name = "a"\n[points]\ncolumns = ["x"]\ngroup = "x"', "both the group"),
        ('name = "a"\n[points]\ndim = 1\nscale = [0]', "above zero"),
        ('name = "a"\n[points]\ncolumns = ["x"]\n[records]\nid = "x"', "cannot be the id"),
        ('name = "a"\nmode = "window"\n[points]\ndim = 2', "go together"),
        ('name = "a"\nmode = "events"\n[points]\ndim = 2\n[records]\nformat = "debezium"', "twice"),
        ('name = "a"\n[points]\ndim = 2\n[schema_registry]\ntimeout = 3', "url"),
        ("name = ", "TOML"),
    ],
)
def test_invalid_setting_is_named(tmp_path, text, expected_message):
    path = tmp_path / "c.toml"
    path.write_text(text)
    with pytest.raises(ConfigError, match=expected_message):
        load_config(path)


def test_fingerprint_follows_only_what_decides_the_sketch():
    plain = compute_fingerprint({"dim": 2})
    assert plain == compute_fingerprint(
        {"dim": 2, "max_k": 20}, kafka={"sasl.password": "x"}, clustering={"k": 3}
    )
    changes = [
        {"dim": 3},
        {"seed": 1},
        {"max_k": 21},
        {"delta": 9},
        {"dtype": "int8"},
        {"columns": ["a", "b"]},
    ]
    assert len({plain, *(compute_fingerprint({"dim": 2} | change) for change in changes)}) == len(changes) + 1


def test_fingerprint_is_frozen():
    """Checkpoints hold it, so a new setting must not change it."""
    assert compute_fingerprint({"columns": ["a", "b"]}) == "4317e64546936dfe36ee99d3f4899dbe"


def test_fingerprint_follows_how_records_are_read():
    changes = [
        {},
        {"mode": "table"},
        {"mode": "window", "window": "1h"},
        {"records": {"id": "user"}},
        {"schema_registry": {"url": "http://a"}},
    ]
    fingerprints = [compute_fingerprint({"dim": 2}, **change) for change in changes]
    assert len(set(fingerprints)) == len(changes)
    assert (
        compute_fingerprint({"dim": 2}, mode="window", window="2h") == fingerprints[2]
    )  # the length may change
    assert fingerprints[4] == compute_fingerprint({"dim": 2}, schema_registry={"url": "http://b"})


def test_the_environment_sets_records_and_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {
        "NAME": "a",
        "POINTS_COLUMNS": "x,y",
        "POINTS_FILL": "1,2.5",
        "RECORDS_FORMAT": "debezium",
        "SCHEMA_REGISTRY_URL": "http://a",
        "SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO": "me:hunter2",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"STREAMPROC_{name}", value)
    config = load_config()
    assert (config.mode, config.points.fill) == ("table", (1, 2.5)) and "hunter2" not in repr(config)
    assert config.schema_registry == {"url": "http://a", "basic.auth.user.info": "me:hunter2"}


def test_durations():
    assert [parse_duration(text) for text in ("5s", "1.5m", "1h")] == [5, 90, 3600]


@pytest.mark.parametrize("columns", [["lat", "lon"], ["pickup.Latitude", "x"], ["y", "lat_lng.lng"]])
def test_latitude_first_columns_are_reordered_with_their_settings(columns):
    points = {"columns": columns, "metric": "haversine", "fill": [60, 10]}
    config = make_config({"name": "a", "points": points, "clustering": {"fixed": [[61, 11]]}})
    assert config.points.columns == tuple(reversed(columns))
    assert (config.points.fill, config.clustering.fixed) == ((10, 60), ((11, 61),))
    assert make_config({"name": "a", "points": {"columns": columns}}).points.columns == tuple(columns)


def test_latitude_first_columns_give_true_distances():
    points = {"columns": ["lat", "lon"], "metric": "haversine"}
    config, clusterings = make_config({"name": "a", "points": points, "clustering": {"k": 1}}), []
    run_embedded(
        config, [pa.table({"lat": [60.0, 60.0], "lon": [0.0, 1.0]}), Ask()], on_clustering=clusterings.append
    )
    assert clusterings[-1].cost == pytest.approx(55.6, abs=0.1)
    center = dict(zip(clusterings[-1].columns, clusterings[-1].clusters[0].center, strict=True))
    assert center["lat"] == pytest.approx(60, abs=0.01)


def test_checkpoint_with_swapped_axes_has_another_fingerprint():
    swapped_axes_fingerprint = "379f6949a049905a626b5503e3f359e5"
    latitude_first, longitude_first = (
        compute_fingerprint({"columns": columns, "metric": "haversine"})
        for columns in (["lat", "lon"], ["lon", "lat"])
    )
    assert latitude_first not in (swapped_axes_fingerprint, longitude_first)
    assert longitude_first == "88500c202b4231a1fccbb752e5febd47"


def test_web_token_is_validated_and_never_shown():
    config = make_config({"name": "a", "points": {"dim": 2}, "web": {"token": "hunter2-hunter2-hunter2\n"}})
    assert config.web.token == "hunter2-hunter2-hunter2"
    with pytest.raises(ConfigError, match="at least 16") as raised:
        make_config({"name": "a", "points": {"dim": 2}, "web": {"token": "hunter2"}})
    assert "hunter2" not in f"{config} {config.web} {raised.value}"
