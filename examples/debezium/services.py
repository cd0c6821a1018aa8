"""PostgreSQL, and Kafka Connect with Debezium, as temporary processes on loopback."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

EXAMPLE_DIRECTORY = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 280


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Service:
    """A process that writes to the file `log`. It gets `stop_signal` when the `with` block ends."""

    def __init__(
        self, command: Sequence[Any], log: Path, stop_signal: int = signal.SIGKILL, **options: Any
    ) -> None:
        self.log, self.stop_signal = log, stop_signal
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, cwd=log.parent, **options
            )

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def wait_until(self, description: str, is_ready: Callable[[], object]) -> None:
        """Poll `is_ready`, and raise `TimeoutError` if the process exits or `TIMEOUT_SECONDS` pass first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(
                    f"Timed out waiting for {description}. {self.log} ends:\n{self.log.read_text()[-4000:]}"
                )
            time.sleep(0.1)

    def wait_for_log_message(self, text: str) -> None:
        self.wait_until(repr(text), lambda: text in self.log.read_text())


def find_postgres_binaries() -> Path | None:
    """Return the directory of the server's binaries, if they are installed. Debian keeps them off the PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(initdb).resolve().parent if initdb else None


class Database:
    """The address and password of a PostgreSQL server."""

    def __init__(self, binaries: Path) -> None:
        self.binaries, self.port, self.password = binaries, find_free_port(), secrets.token_hex(16)

    def get_login_settings(self) -> dict[str, str]:
        """Return the connector settings that log in to this server."""
        return {
            "database.hostname": "127.0.0.1",
            "database.port": str(self.port),
            "database.dbname": "postgres",
            "database.user": "postgres",
            "database.password": self.password,
        }

    def prepare_connector(self, directory: Path, stream: str) -> dict[str, str]:
        """Run the SQL that `streamproc init --debezium` wrote in `directory`, and return its connector settings.

        Only the placeholders for the login are replaced.
        """
        self.execute_sql((directory / f"{stream}.sql").read_text())
        request = json.loads((directory / f"{stream}.connector.json").read_text())
        return {"name": request["name"]} | request["config"] | self.get_login_settings()

    def execute_sql(self, statements: str) -> str:
        """Run `statements` with psql, and return its unaligned output."""
        command = [str(self.binaries / "psql"), "-XqAt", "-v", "ON_ERROR_STOP=1", "-h", "127.0.0.1"]
        return subprocess.check_output(
            [*command, "-p", str(self.port), "-U", "postgres"],
            input=statements,
            text=True,
            env=os.environ | {"PGPASSWORD": self.password},
        )


@contextmanager
def run_postgres(directory: Path) -> Iterator[Database]:
    """Run a PostgreSQL server with logical decoding, whose data is in `directory`."""
    binaries = find_postgres_binaries()
    if binaries is None:
        raise SystemExit("PostgreSQL's server is not installed; install it, and put initdb on the PATH")
    database, server_directory = Database(binaries), directory / "postgres"
    server_directory.mkdir(mode=0o700)
    (server_directory / "password").write_text(database.password)
    options: dict[str, Any] = {}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root
        options = {"user": "nobody"}
        directory.chmod(0o711)
        shutil.chown(server_directory, "nobody")
    subprocess.run(
        [
            binaries / "initdb",
            "-D",
            "data",
            "-U",
            "postgres",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-N",
        ],
        cwd=server_directory,
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"LC_ALL": "C"},
        **options,
    )
    command = [
        binaries / "postgres",
        "-D",
        server_directory / "data",
        "-h",
        "127.0.0.1",
        "-p",
        database.port,
        "-k",
        "",
    ]
    with Service(
        [*command, "-c", "wal_level=logical"], server_directory / "postgres.log", signal.SIGINT, **options
    ) as server:
        server.wait_for_log_message("ready to accept connections")
        yield database


def _fetch_jars() -> Path:
    """Return the directory of the jars in the POM. It is created atomically, once per version of the POM."""
    pom, cache = (
        EXAMPLE_DIRECTORY / "pom.xml",
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"),
    )
    jars = cache / "streamproc" / f"debezium-{zlib.crc32(pom.read_bytes())}"
    if not jars.is_dir():
        print(f"Fetching Kafka Connect and Debezium into {jars}", flush=True)
        partial = jars.with_suffix(f".{os.getpid()}")
        command = ["mvn", "--batch-mode", "--quiet", "--file", str(pom), "dependency:copy-dependencies"]
        subprocess.run([*command, "-DincludeScope=runtime", f"-DoutputDirectory={partial}"], check=True)
        try:
            partial.rename(jars)
        except OSError:  # another run was first
            shutil.rmtree(partial)
    return jars


_LOG4J_PROPERTIES = """
appender.console.type=Console
appender.console.name=console
appender.console.layout.type=PatternLayout
appender.console.layout.pattern=%d %p %m%n
rootLogger.level=WARN
rootLogger.appenderRef.console.ref=console
"""


def start_connect(directory: Path, broker: str, *connectors: dict[str, str]) -> Service:
    """Start Kafka Connect with these `connectors`. Its offsets persist in `directory` between starts."""
    worker = {
        "bootstrap.servers": broker,
        "listeners": f"http://127.0.0.1:{find_free_port()}",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "offset.storage.file.filename": directory / "connect.offsets",
        "offset.flush.interval.ms": 2000,
        "plugin.discovery": "service_load",
    }
    (directory / "connect.properties").write_text(
        "".join(f"{name}={value}\n" for name, value in worker.items())
    )
    (directory / "log4j2.properties").write_text(_LOG4J_PROPERTIES)
    files = [directory / f"{connector['name']}.json" for connector in connectors]
    for file, connector in zip(files, connectors, strict=True):
        file.touch(mode=0o600)
        file.write_text(json.dumps(connector))
    java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", _fetch_jars() / "*"]
    main = ["-Dlog4j2.configurationFile=log4j2.properties", "org.apache.kafka.connect.cli.ConnectStandalone"]
    return Service([*java, *main, "connect.properties", *files], directory / "connect.log")
