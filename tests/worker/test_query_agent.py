"""The query agent on its own, with a mock sink."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from sketches import Coreset
from sketches.errors import InfeasibleConstraintsError, ProblemTooLargeError, SolverTimeoutError
from streamproc.config import make_config
from streamproc.pipeline.queries.agent import AnswerJob, PublishJob, QueryAgent, TakeoverJob
from streamproc.pipeline.queries.sequence import ClusteringSequence
from streamproc.protocol import Query, decode_clustering, encode
from streamproc.results import build_empty_record
from tests.worker.harness import generate_blobs

SITES = [[0, 0], [5, 5]]


def make_stream_config(points=None, **clustering):
    return make_config(
        {"name": "s", "points": {"dim": 2} | (points or {}), "clustering": {"k": 2} | clustering}
    )


def make_snapshot(X, **coreset_options):
    coreset = Coreset(np.reshape(X, (-1, 2)), **coreset_options)
    return SimpleNamespace(
        coreset=coreset,
        count=len(X),
        offsets={},
        window_starts={},
        rejected_count=0,
        incomplete_until=0,
        cutoff=None,
    )


def publish_snapshot(agent, snapshot):
    agent.run_sequence_job(job := PublishJob(snapshot))
    return job.done.result()


def fail_constrained_solves(monkeypatch, error):
    cluster = Coreset.cluster

    def cluster_or_fail(coreset, **options):
        if "max_size" in options:
            raise error
        return cluster(coreset, **options)

    monkeypatch.setattr(Coreset, "cluster", cluster_or_fail)


@pytest.mark.parametrize("point_count", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"fixed": SITES},
        {"fixed": SITES, "max_size": 5},
        {"fixed": SITES, "fair": 0.1},
        {"fixed": SITES, "outliers": 1},
        {"candidates": SITES},
        {"objective": "k-center"},
    ],
    ids=lambda options: "-".join(options),
)
def test_record_with_empty_clusters_survives_encoding(options, point_count):
    agent = QueryAgent(make_stream_config({"group": "kind"}, **options), Mock())
    record = publish_snapshot(agent, make_snapshot(generate_blobs(point_count), groups=["a"] * point_count))
    assert decode_clustering(encode(record)) == record
    assert b"[null" not in encode(record)
    assert point_count or all(cluster.representative is None for cluster in record.clusters)


@pytest.mark.parametrize("error_type", [InfeasibleConstraintsError, SolverTimeoutError, ProblemTooLargeError])
def test_only_infeasibility_is_reported_as_unmet_constraints(error_type, monkeypatch):
    fail_constrained_solves(monkeypatch, error_type("reason"))
    agent, snapshot = QueryAgent(make_stream_config(max_size=80), Mock()), make_snapshot(generate_blobs(100))
    record = publish_snapshot(agent, snapshot)
    is_infeasible = error_type is InfeasibleConstraintsError
    assert (record.infeasible, record.solver_error) == (
        ("reason", None) if is_infeasible else (None, "reason")
    )
    assert ("does not meet" in record.warnings[0]) == is_infeasible
    assert (record.constraints, len(record.clusters)) == (None, 2)

    # On unchanged data, only a solve that timed out is repeated.
    monkeypatch.undo()
    assert (publish_snapshot(agent, snapshot).constraints is not None) == (error_type is SolverTimeoutError)


def test_untyped_error_propagates(monkeypatch):
    fail_constrained_solves(monkeypatch, ValueError("defect"))
    sink, snapshot = Mock(), make_snapshot(generate_blobs(100))
    agent = QueryAgent(make_stream_config(max_size=80), sink)
    with pytest.raises(ValueError, match="defect"):
        publish_snapshot(agent, snapshot)
    with pytest.raises(ValueError, match="defect"):
        agent.run_answer_job(AnswerJob(snapshot, [Query("r", k=3)]))
    assert not sink.publish_clustering.called and not sink.write_refusal.called


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ("missing",)},
        {"columns": (7,)},
        {"group": "missing"},
        {"centers": ((1.0,),)},
        {"centers": ((1e300, 0.0),)},
        {"centers": ((0.0, 91.0),)},
        {"fixed": ((0.0, 91.0),)},
        {"fixed": ((0.0, 1.0), (1.0, 1.0), (2.0, 1.0))},
        {"candidates": ((1.0,),)},
        {"min_size": 90},
        {"max_size": 2},
        {"min_size": 9, "max_size": 2},
        {"fair": 0.1},
        {"opening_cost": 1, "curve": (1, 2)},
    ],
    ids=str,
)
def test_unanswerable_query_is_refused_without_stopping_the_agent(options):
    sink, snapshot = Mock(), make_snapshot(generate_blobs(100) / 2, metric="haversine")
    agent = QueryAgent(make_stream_config({"metric": "haversine"}), sink)
    agent.run_answer_job(AnswerJob(snapshot, [Query("r", **options)]))
    assert sink.write_refusal.call_args.args[0].request_id == "r"


@pytest.mark.parametrize("points", [{}, {"weight": "amount"}], ids=["counts", "weights"])
def test_retained_warm_start_equals_the_one_restored_on_takeover(points):
    config, weights = make_stream_config(points, k=5), np.random.default_rng(0).uniform(1, 3, 300)
    first, second = (make_snapshot(generate_blobs(300, seed), weights=weights) for seed in (1, 2))
    base = build_empty_record(config, first.coreset, sequence=0, points=300)
    record, retained = ClusteringSequence.restore(config, None).solve_next(base, first.coreset)
    restored = ClusteringSequence.restore(config, decode_clustering(encode(record)))
    np.testing.assert_equal(retained.previous._asdict(), restored.previous._asdict())

    leader = QueryAgent(config, Mock())
    published = decode_clustering(encode(publish_snapshot(leader, first)))
    successor = QueryAgent(config, Mock(acquire_leadership=lambda: published))
    successor.run_sequence_job(TakeoverJob())
    expected, actual = publish_snapshot(leader, second), publish_snapshot(successor, second)
    assert actual.sequence == 2 and replace(actual, time=expected.time) == expected
