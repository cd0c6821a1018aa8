"""Real Apache Kafka from deploy/local-kafka, for the tests and the benchmarks."""

import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path

LOCAL_KAFKA = Path(__file__).parents[2] / "deploy" / "local-kafka"
START_TIMEOUT_SECONDS = 280  # the first start downloads Kafka


def find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def build_client_settings(address, **settings):
    """Return the properties of a client that logs nothing and reconnects quickly."""
    common = {"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 500}
    return common | {name.replace("_", "."): value for name, value in settings.items()}


class Broker:
    """One node. It keeps its ports and its data when it is started again."""

    def __init__(self, directory, *properties, ports=None, cluster_id=None):
        port, controller_port = ports or find_free_ports(2)
        self.address, self.data = f"127.0.0.1:{port}", directory / "kafka"
        options = ["--port", port, "--controller-port", controller_port, "--dir", self.data]
        options += ["--cluster-id", cluster_id] if cluster_id else []
        options += [argument for setting in properties for argument in ("--set", setting)]
        self._command = list(map(str, [LOCAL_KAFKA, *options]))
        self._log = directory / "kafka.log"
        self._process = None

    def start(self):
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as log:
            log_start = log.tell()
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in self._log.read_bytes()[log_start:]:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"deploy/local-kafka did not start:\n{self._log.read_text()[-4000:]}")
            time.sleep(0.1)

    def stop(self, signal_number=signal.SIGKILL):
        if self._process is not None:
            self._process.send_signal(signal_number)
            self._process.wait()

    def get_client_settings(self, **settings):
        return build_client_settings(self.address, **settings)


def create_quorum(directory, count, *properties):
    """Return the nodes of one cluster, by id. Start them concurrently, because each waits for a majority.

    Only Kafka's internal topics are configured for replication. Others get the default of one replica.
    """
    ports = find_free_ports(2 * count)
    nodes = {node: ports[2 * node - 2 : 2 * node] for node in range(1, count + 1)}
    voters = ",".join(f"{node}@127.0.0.1:{pair[1]}" for node, pair in nodes.items())
    shared = [
        f"controller.quorum.voters={voters}",
        f"offsets.topic.replication.factor={count}",
        f"transaction.state.log.replication.factor={count}",
        f"transaction.state.log.min.isr={count // 2 + 1}",
        *properties,
    ]
    name = uuid.uuid4().hex[:21] + "A"  # 16 bytes in base 64
    return {
        node: Broker(directory / f"broker-{node}", f"node.id={node}", *shared, ports=pair, cluster_id=name)
        for node, pair in nodes.items()
    }
