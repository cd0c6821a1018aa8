import pytest

from streamproc.config import load_config
from streamproc.errors import UserError

FILE = 'name = "a"\n[points]\ndim = 2\n[kafka]\nsasl.mechanisms = "PLAIN"\nclient.id = "kept"\n'


@pytest.fixture
def load_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_settings(file=None, **variables):
        if file:
            (tmp_path / "streamproc.toml").write_text(file)
        for name, value in variables.items():
            monkeypatch.setenv(f"STREAMPROC_{name}", value)
        return load_config()

    return load_settings


def test_no_file_is_needed(load_settings):
    config = load_settings(
        NAME="2024",
        SHARDS="3",
        EVENTS_TOPIC="rides",
        ACCEPT_MISSING_HISTORY="True",
        POINTS_COLUMNS="lon, lat",
        POINTS_ORIGIN="[1, 2.5]",
        POINTS_MAX_K="50",
        CLUSTERING_EVERY="1m",
        KAFKA_SASL_PASSWORD=" 007\n",
        KAFKA_LOG__LEVEL="3",
    )
    assert (config.name, config.shards, config.topics.events) == ("2024", 3, "rides")
    assert config.accept_missing_history is True
    assert config.clustering.every_seconds == 60
    assert (config.kafka["sasl.password"], config.kafka["log_level"]) == (" 007", "3")
    assert config.points.columns == ("lon", "lat")
    assert (config.points.dim, config.points.max_k, config.points.origin) == (2, 50, (1.0, 2.5))


def test_variables_override_the_file(load_settings):
    config = load_settings(FILE, POINTS_DIM="5", KAFKA_SASL_MECHANISM="SCRAM-SHA-256", SHARDS="")
    assert (config.name, config.points.dim, config.shards) == ("a", 5, 1)
    assert (config.kafka["sasl.mechanism"], config.kafka["client.id"]) == ("SCRAM-SHA-256", "kept")
    assert "sasl.mechanisms" not in config.kafka


def test_unrelated_variables_are_ignored(load_settings):
    expected = load_settings(FILE)
    links = dict.fromkeys(["PORT", "WEB_PORT", "KAFKA_PORT", "KAFKA_PORT_9092_TCP"], "tcp://10.0.0.1:9092")
    assert (
        load_settings(**links, KAFKA_SERVICE_HOST="10.0.0.1", VERSION="1", CONFIG="x", TEST_KAFKA="y")
        == expected
    )


@pytest.mark.parametrize(
    ("variable", "value", "expected_message"),
    [
        ("SHARD", "2", "did you mean STREAMPROC_SHARDS"),
        ("K", "2", "did you mean STREAMPROC_CLUSTERING_K"),
        ("BOOTSTRAP_SERVERS", "x", "did you mean STREAMPROC_KAFKA_BOOTSTRAP_SERVERS"),
        ("SHARDS", "two", "STREAMPROC_SHARDS must be a whole number"),
        ("WEB_PORT", "70000", "STREAMPROC_WEB_PORT.*65535"),
        ("EVENTS_TOPIC", "a.state", "itself writes to"),
    ],
)
def test_invalid_variable_is_named(load_settings, variable, value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_settings(FILE, **{variable: value})
