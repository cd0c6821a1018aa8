"""The sink of a run without a broker."""

from collections.abc import Callable
from dataclasses import dataclass

from streamproc.protocol import Answer, Clustering, KeyedBatch, KeyedEntry, Refusal, Rejected


@dataclass
class CallbackSink:
    """A `ResultSink` that passes clusterings and rejects to callbacks."""

    on_clustering: Callable[[Clustering], object] | None = None
    on_reject: Callable[[int, str], object] | None = None

    def write_rejects(self, records: list[Rejected]) -> None:
        if self.on_reject is not None:
            for record in records:
                self.on_reject(record.offset, record.reason)

    def publish_clustering(self, clustering: Clustering) -> None:
        if self.on_clustering is not None:
            self.on_clustering(clustering)

    def publish_keyed_clusterings(self, batch: KeyedBatch) -> None:
        for entry in batch.entries:
            self.publish_clustering(entry.clustering)

    def acquire_keyed_leadership(self) -> list[KeyedEntry]:
        """Each run starts its own sequence for each key."""
        return []

    def flush(self) -> None:
        """A reject is delivered by the time its callback returns."""

    def verify_source(self) -> None:
        """The input cannot be replaced during a run."""

    def acquire_leadership(self) -> None:
        """Each run starts its own sequence."""

    def write_answer(self, answer: Answer) -> None:
        """No queries arrive without a broker."""

    def write_refusal(self, refusal: Refusal) -> None:
        """No queries arrive without a broker."""
