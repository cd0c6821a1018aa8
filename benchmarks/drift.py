"""Whether the interval of the retraining gain contains the true gain, and whether a new topic is reported."""

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.coverage_data import generate_points
from benchmarks.measuring import Options, Table
from benchmarks.report import format_markdown
from benchmarks.sentences import Sentences, load_sentences
from sketches import Clustering, Sketch
from sketches.validation import get_objective_power

DOCUMENT_COUNT, NEW_DOCUMENT_COUNT = 32_000, 600
NEW_TOPICS = ("food", "body", "animal", "state")


class DataSet(NamedTuple):
    name: str
    points: np.ndarray
    metric: str
    objective: str
    k: int
    max_k: int


# Each change takes a uniform number and a rank along a random direction for every point, both in [0, 1). It returns
# the masks of the points that are live before and after.
CHANGES: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "2% replaced": lambda uniform, _rank: (uniform < 0.98, uniform > 0.02),
    "half replaced": lambda uniform, _rank: (uniform < 2 / 3, uniform > 1 / 3),
    "a region appears": lambda _uniform, rank: (rank < 0.85, rank >= 0),
    "a region disappears": lambda _uniform, rank: (rank >= 0, rank < 0.7),
    "density shifts": lambda uniform, rank: (uniform > rank**3, uniform > (1 - rank) ** 3),
}


def _load_data_sets(sentences: Sentences) -> Iterator[DataSet]:
    yield DataSet("sentences", sentences.vectors, "cosine", "k-means", 64, 20)
    for kind, metric, objective, k, max_k in (
        ("embeddings", "euclidean", "k-means", 100, 20),
        ("gaussian-mixture", "euclidean", "k-median", 20, 20),
        ("lognormal", "euclidean", "k-means", 10, 20),
    ):
        yield DataSet(kind, generate_points(kind, metric), metric, objective, k, max_k)


def _compute_true_cost(result: Clustering, points: np.ndarray) -> float:
    return float((result.assign(points)[1] ** get_objective_power(result.objective)).sum())


def _run_scenario(data: DataSet, change: str, seed: int) -> list[object]:
    rng, points = np.random.default_rng(seed), data.points
    rank = np.argsort(np.argsort(points @ rng.standard_normal(points.shape[1]))) / len(points)
    before, after = CHANGES[change](rng.random(len(points)), rank)
    sketch = Sketch(points.shape[1], dtype="float32", metric=data.metric, max_k=data.max_k, seed=seed)
    sketch.insert(points[before], np.flatnonzero(before))
    baseline = sketch.cluster(data.k, data.objective, seed=seed + 1)
    sketch.delete(points[before & ~after], np.flatnonzero(before & ~after))
    sketch.insert(points[after & ~before], np.flatnonzero(after & ~before))
    report = sketch.measure_drift(baseline)
    live = points[after]
    true_gain = _compute_true_cost(baseline, live) / _compute_true_cost(report.retrained, live) - 1
    uncorrected_gain = report.current.cost / report.retrained.cost - 1
    low, high = report.retrain_gain_interval
    gains = [f"{gain:.2%}" for gain in (true_gain, uncorrected_gain, report.retrain_gain)]
    covered = "yes" if low <= true_gain <= high else "no"
    return [
        f"{data.name}, k = {data.k}",
        change,
        *gains,
        f"{low:.2%} to {high:.2%}",
        len(report.new_clusters),
        covered,
    ]


def measure_coverage(sentences: Sentences, seed: int, changes: list[str]) -> Table:
    scenarios = [(data, change) for data in _load_data_sets(sentences) for change in changes]
    rows = [_run_scenario(*scenario, 1000 * seed + index) for index, scenario in enumerate(scenarios)]
    return Table(
        "The gain of a retraining",
        f"The interval contains the true gain in {sum(row[-1] == 'yes' for row in rows)} of {len(rows)} "
        "scenarios. The baseline comes from the same sketch before the change. The true gain compares its "
        "centres with the retrained ones on all live points, and the uncorrected gain does so on the coreset.",
        ["data", "change", "true gain", "uncorrected", "reported", "interval", "new clusters", "contained"],
        rows,
    )


def _find_topic(sentences: Sentences, topic: str | None, k: int, seed: int) -> list[object]:
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(sentences.ids))
    is_topic = sentences.topics[order] == topic
    new_rows = order[is_topic if topic else slice(None)][:NEW_DOCUMENT_COUNT]
    old_rows = order[~is_topic & ~np.isin(order, new_rows)][: DOCUMENT_COUNT - NEW_DOCUMENT_COUNT]
    sketch = Sketch(384, dtype="float32", metric="cosine", max_k=k, seed=seed)
    sketch.insert(sentences.vectors[old_rows], old_rows)
    baseline = sketch.cluster(k, "k-means")
    sketch.insert(sentences.vectors[new_rows], new_rows)
    groups = sketch.measure_drift(baseline).new_clusters
    ids = [id_ for group in groups for id_ in group.example_ids]
    sizes = ", ".join(f"{group.size:,.0f}" for group in groups) or "none"
    share = f"{np.isin(ids, new_rows).sum()} of {len(ids)}"
    return [topic or "none: 600 of the old topics", f"{len(sketch):,}", k, sizes, share]


def measure_topics(sentences: Sentences, seed: int, topics: tuple[str, ...]) -> Table:
    return Table(
        "A new topic",
        f"The baseline has no document of one WordNet topic, and then {NEW_DOCUMENT_COUNT} are inserted. The "
        "documents are all-MiniLM-L6-v2 embeddings of definitions.",
        ["topic", "documents", "k", "sizes of the new clusters", "example ids that are new documents"],
        [_find_topic(sentences, topic, k, seed) for topic in (*topics, None) for k in (20, 100)],
    )


def measure_tables(options: Options, seed: int = 0) -> Iterator[Table]:
    sentences = load_sentences()
    yield measure_coverage(sentences, seed, list(CHANGES)[: 1 if options.quick else None])
    yield measure_topics(sentences, seed, NEW_TOPICS[: 1 if options.quick else None])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="selects other changes and other samples")
    for table in measure_tables(Options(None, None, False), parser.parse_args().seed):
        print(format_markdown(table), end="\n\n", flush=True)
