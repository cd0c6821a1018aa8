"""SASL, TLS and managed services' topic policies, against a dedicated broker with temporary certificates."""

import base64
import json
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AdminClient,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from streamproc.config import make_config
from streamproc.errors import UserError
from streamproc.kafka import connection, oauth, security, topics
from streamproc.kafka.changelog_topic import prepare_changelog_topic
from tests.conftest import find_free_ports, run_local_kafka
from tests.worker.broker import LOCAL_KAFKA
from tests.worker.harness import TIMEOUT_SECONDS, Stream

PASSWORD = "correct-horse"
# The grants in docs/operations.md. Every test stream's name has this prefix.
GRANTS = {"TOPIC": "CREATE READ WRITE DELETE DESCRIBE_CONFIGS", "GROUP": "READ", "TRANSACTIONAL_ID": "WRITE"}
PREFIX = "test-"
POLICY_SOURCE = Path(__file__).with_name("ManagedServicePolicy.java")
JAAS = "org.apache.kafka.common.security"


def create_certificate(directory, name):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -addext subjectAltName=IP:127.0.0.1"
    command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    keystore = directory / f"{name}.pem"
    keystore.write_text((directory / f"{name}.key").read_text() + (directory / f"{name}.crt").read_text())


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory):
    if not all(map(shutil.which, ("javac", "mvn", "openssl"))):
        pytest.skip("needs a JDK, Maven and OpenSSL")
    directory = tmp_path_factory.mktemp("secure_broker")
    for name in ("broker", "client"):
        create_certificate(directory, name)
    plain, controller, sasl, mutual = find_free_ports(4)
    listeners = f"PLAINTEXT://127.0.0.1:{plain},SASL_SSL://127.0.0.1:{sasl},SSL://127.0.0.1:{mutual}"
    properties = [
        f"listeners={listeners},CONTROLLER://127.0.0.1:{controller}",
        f"advertised.listeners={listeners}",
        "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:ANONYMOUS;User:CN=client",
        "ssl.keystore.type=PEM",
        f"ssl.keystore.location={directory}/broker.pem",
        "ssl.truststore.type=PEM",
        f"ssl.truststore.location={directory}/client.crt",
        "ssl.client.auth=required",
        "create.topic.policy.class.name=ManagedServicePolicy",
        "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        f"listener.name.sasl_ssl.oauthbearer.sasl.jaas.config={JAAS}.oauthbearer.OAuthBearerLoginModule required;",
        f'listener.name.sasl_ssl.plain.sasl.jaas.config={JAAS}.plain.PlainLoginModule required user_app="{PASSWORD}";',
        f"listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={JAAS}.scram.ScramLoginModule required;",
    ]
    jars = subprocess.check_output([LOCAL_KAFKA, "--jars"], text=True).strip()
    subprocess.run(["javac", "-cp", f"{jars}/*", "-d", directory, POLICY_SOURCE], check=True)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CLASSPATH", str(directory))
            address = stack.enter_context(run_local_kafka(directory, (plain, controller), properties))
        admin = AdminClient({"bootstrap.servers": address})
        acls = [
            AclBinding(kind, PREFIX, "PREFIXED", "User:app", "*", operation, "ALLOW")
            for kind, operations in GRANTS.items()
            for operation in operations.split()
        ]
        for created in admin.create_acls(acls).values():
            created.result()
        scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        user = UserScramCredentialUpsertion("app", scram, PASSWORD.encode())
        admin.alter_user_scram_credentials([user])["app"].result()
        while not admin.describe_user_scram_credentials().result():
            time.sleep(0.05)
        del admin
        yield SimpleNamespace(
            directory=directory, plain=address, sasl=f"127.0.0.1:{sasl}", mutual=f"127.0.0.1:{mutual}"
        )


def build_kafka_table(secure_broker, mechanism, trusted="broker"):
    trust = f'ssl.ca.location = "{secure_broker.directory}/{trusted}.crt"\n'
    if mechanism is None:
        files = f'ssl.certificate.location = "{secure_broker.directory}/client.crt"\n'
        return f'{trust}{files}ssl.key.location = "{secure_broker.directory}/client.key"\nsecurity.protocol = "SSL"'
    return f'{trust}security.protocol = "SASL_SSL"\nsasl.mechanism = "{mechanism}"\nsasl.username = "app"'


@pytest.mark.kafka
@pytest.mark.parametrize("mechanism", ["PLAIN", "scram-sha-512", None])
def test_worker_and_clients_share_security_properties(secure_broker, run, tmp_path, monkeypatch, mechanism):
    if mechanism:
        monkeypatch.setenv("STREAMPROC_KAFKA_SASL_PASSWORD", PASSWORD)
    with closing(Stream(secure_broker.sasl if mechanism else secure_broker.mutual, tmp_path)) as stream:
        stream.write_config(kafka=build_kafka_table(secure_broker, mechanism))
        run("produce -", stdin="1,2\n3,4\n")
        stream.start()
        assert json.loads(run("query --json").stdout)["points"] == 2
        assert json.loads(run("tail --json --count 1").stdout)["stream"] == stream.name
        assert stream.stop() == 0
        assert PASSWORD not in stream.read_log()


@pytest.mark.kafka
def test_a_failed_login_names_its_cause(secure_broker, run, tmp_path):
    failures = [
        ("PLAIN", "broker", "wrong-horse", "authentication"),
        ("SCRAM-SHA-512", "broker", "wrong-horse", "authentication"),
        ("PLAIN", "client", PASSWORD, "certificate"),
    ]
    with ExitStack() as stack:
        streams = []
        # The workers run concurrently, since each retries until its timeout.
        for mechanism, trusted, password, _ in failures:
            (directory := tmp_path / f"{mechanism}-{trusted}").mkdir()
            streams.append(stream := stack.enter_context(closing(Stream(secure_broker.sasl, directory))))
            stream.write_config(
                kafka=f'{build_kafka_table(secure_broker, mechanism, trusted)}\nsasl.password = "{password}"'
            )
            stream.launch_worker()
        for stream, (*_, password, cause) in zip(streams, failures, strict=True):
            message = run(["query", "--config", str(stream.config)], status=1).stderr
            assert stream.process.wait(TIMEOUT_SECONDS) == 1
            for text in (message, stream.read_log()):
                assert cause in text.lower()
                assert password not in text
                assert "Traceback" not in text


class TokenHandler(BaseHTTPRequestHandler):
    """An OAuth token endpoint. Its unsigned tokens are accepted by the broker's default validator."""

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        credentials = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        if credentials != f"app:{PASSWORD}" or form != {
            "grant_type": ["client_credentials"],
            "scope": ["kafka"],
        }:
            return self.send_error(401)
        claims = {"sub": "app", "iat": int(time.time()) - 5, "exp": int(time.time()) + 600}
        parts = [
            base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in ({"alg": "none"}, claims)
        ]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        token = ".".join(part.rstrip("=") for part in parts) + "."
        self.wfile.write(json.dumps({"access_token": token, "expires_in": 600}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def token_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


def build_oauth_table(secure_broker, properties):
    return (
        f'ssl.ca.location = "{secure_broker.directory}/broker.crt"\nsecurity.protocol = "SASL_SSL"\n'
        f'sasl.mechanism = "OAUTHBEARER"\n{properties}'
    )


@pytest.mark.kafka
def test_every_command_works_with_oidc_under_a_topic_policy(
    secure_broker, token_url, run, tmp_path, monkeypatch
):
    oidc = (
        'sasl.oauthbearer.method = "oidc"\nsasl.oauthbearer.client.id = "app"\n'
        f'sasl.oauthbearer.scope = "kafka"\nsasl.oauthbearer.token.endpoint.url = "{token_url}"'
    )
    with closing(Stream(secure_broker.sasl, tmp_path)) as stream:
        stream.name += "-msk"
        stream.write_config(kafka=build_oauth_table(secure_broker, oidc))
        monkeypatch.setenv("STREAMPROC_KAFKA_SASL_OAUTHBEARER_CLIENT_SECRET", "wrong-horse")
        message = run("query", status=1).stderr
        assert "HTTP 401" in message
        assert "wrong-horse" not in message

        monkeypatch.setenv("STREAMPROC_KAFKA_SASL_OAUTHBEARER_CLIENT_SECRET", PASSWORD)
        run("produce -", stdin="1,2\n3,4\n")
        stream.start()
        assert json.loads(run("query --json").stdout)["points"] == 2
        assert json.loads(run("tail --json --count 1").stdout)["stream"] == stream.name
        assert json.loads(run("status --json").stdout)["workers"] == 1
        assert stream.stop() == 0
        assert PASSWORD not in stream.read_log()
        assert "holding 2 points" in run("reshard 2").stdout

        unsecured = 'enable.sasl.oauthbearer.unsecure.jwt = true\nsasl.oauthbearer.config = "principal=app"'
        stream.write_config(shards=2, kafka=build_oauth_table(secure_broker, unsecured))
        assert len(json.loads(run("status --json").stdout)["shards"]) == 2


def test_both_client_libraries_receive_a_signed_msk_token(monkeypatch):
    variables = {
        "ACCESS_KEY_ID": "EXAMPLEKEY",
        "SECRET_ACCESS_KEY": "secret",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    properties = {
        "bootstrap.servers": "boot-1.c1.kafka-serverless.eu-west-1.amazonaws.com:9098",  # never contacted
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "OAUTHBEARER",
        "sasl.oauthbearer.method": "aws_msk_iam",
    }
    tokens = [
        security.build_librdkafka_properties(properties)["oauth_cb"](""),
        security.translate_security_properties(properties).token_source.get_token(),
    ]
    for token, expires_at in tokens:
        query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
        assert query["X-Amz-Credential"][0].startswith("EXAMPLEKEY/")
        assert "/eu-west-1/kafka-cluster/" in query["X-Amz-Credential"][0]
        assert expires_at == pytest.approx(time.time() + 900, abs=60)


@pytest.mark.kafka
def test_token_callback_authenticates_both_client_libraries(secure_broker, run, tmp_path, monkeypatch):
    """The broker cannot verify an AWS signature, so the signer is replaced by one that makes unsigned tokens."""
    monkeypatch.setattr(
        oauth, "_sign_msk_token", lambda _region: oauth._create_unsecured_token({"principal": "app"})
    )
    properties = 'sasl.oauthbearer.method = "aws_msk_iam"\nsasl.oauthbearer.config = "region=eu-west-1"'
    Stream(secure_broker.sasl, tmp_path).write_config(kafka=build_oauth_table(secure_broker, properties))
    run("produce -", stdin="1,2\n")
    assert json.loads(run("status --json").stdout)["shards"][0]["lag"] == 1


@pytest.mark.kafka
@pytest.mark.parametrize(
    ("service", "max_message_bytes", "keeps_history"),
    [("open", 64 << 20, True), ("confluent", 8 << 20, True), ("msk", 8 << 20, False)],
)
@pytest.mark.parametrize("mode", [{"mode": "table"}, {"mode": "window", "window": "1h"}])
def test_topics_are_created_within_the_cluster_policy(
    secure_broker, mode, service, max_message_bytes, keeps_history
):
    settings = {"name": f"{mode['mode']}-{service}", "labels": True, "points": {"dim": 2}}
    config = make_config(settings | mode | {"kafka": {"bootstrap.servers": secure_broker.plain}})
    topics.prepare_topics(config)
    actual = topics.fetch_topic_settings(connection.create_admin_client(config), config.topics.clusterings)
    assert actual["cleanup.policy"].value == "compact"
    assert int(actual["max.message.bytes"].value) == max_message_bytes
    assert (actual["min.compaction.lag.ms"].value != "0") == keeps_history
    if config.mode_traits.requires_ids:
        prepare_changelog_topic(config, admin := connection.create_admin_client(config))
        actual = topics.fetch_topic_settings(admin, config.topics.changelog)
        assert (actual["cleanup.policy"].value, actual["retention.ms"].value) == ("compact,delete", "-1")


@pytest.mark.kafka
def test_required_topic_settings_are_never_omitted(secure_broker):
    config = make_config(
        {"name": "a-finite", "points": {"dim": 2}, "kafka": {"bootstrap.servers": secure_broker.plain}}
    )
    with pytest.raises(
        UserError, match=r"retention.ms must be finite.*Have it created with .*retention.ms=-1"
    ):
        topics.prepare_topics(config)


LOGIN = 'security.protocol = "sasl_ssl"\nsasl.username = "app"\nsasl.password = "hunter2"\n'


@pytest.mark.parametrize(
    ("properties", "expected_message"),
    [
        ('sasl.password = "hunter2"', "no effect"),
        ('security.protocol = "sasl_plaintext"\nssl.key.password = "hunter2"', "no effect"),
        ('security_protocol = "ssl"', "security_protocol"),
        ('security.protocol = "tls"', "must be one of"),
        ('security.protocol = "ssl"\nssl.key.pem = "hunter2"', 'does not support "ssl.key.pem"'),
        (
            'security.protocol = "ssl"\nssl.crl.location = "revoked.pem"',
            'does not support "ssl.crl.location"',
        ),
        ('security.protocol = "ssl"\nssl.key.location = "hunter2"', "names no file"),
        ('security.protocol = "ssl"\nssl.ca.location = "streamproc.toml"', "PEM"),
        (LOGIN, "sasl.mechanism"),
        ('security.protocol = "sasl_ssl"\nsasl.mechanism = "OAUTHBEARER"', "sasl.oauthbearer.method"),
        (LOGIN + 'sasl.mechanism = "PLAIN"\nsasl.oauthbearer.client.secret = "hunter2"', "no effect"),
        (LOGIN + 'sasl.mechanism = "GSSAPI"', "does not support the SASL mechanism"),
        ('security.protocol = "sasl_ssl"\nsasl.mechanisms = "PLAIN"', "STREAMPROC_KAFKA_SASL_PASSWORD"),
    ],
)
def test_ineffective_security_property_is_rejected(run, tmp_path, own_port, properties, expected_message):
    Stream(f"127.0.0.1:{own_port}", tmp_path).write_config(kafka=properties)
    message = run("query", status=1).stderr
    assert expected_message in message
    assert "hunter2" not in message


def test_credentials_in_the_address_are_not_shown(run, tmp_path, own_port):
    Stream(f"app:hunter2@127.0.0.1:{own_port}", tmp_path)
    message = run("query", status=1).stderr
    assert "sasl.password" in message
    assert "hunter2" not in message
