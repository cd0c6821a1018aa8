from streamproc.pipeline.queries import leader, pending
from streamproc.protocol import Query


def get_request_ids(records):
    return [record.request_id for record in records]


def test_full_queue_evicts_the_oldest_query():
    refused = []
    queries = pending.PendingQueries(refused.append)
    for number in range(pending.MAX_PENDING_QUERIES):
        queries.add(Query(str(number), offsets={0: 10}))
    queries.add(Query("no-offsets"))
    assert get_request_ids(refused) == ["0"]
    assert queries.pop_ready_batch({0: 9}, limit=2) == [Query("no-offsets")]
    assert get_request_ids(queries.pop_ready_batch({0: 10}, limit=2)) == ["1", "2"]


def test_batch_is_cancelled_once_all_its_queries_are():
    refused = []
    queries = pending.PendingQueries(refused.append)
    for query in (Query("a"), Query("b"), Query("queued", k=5)):
        queries.add(query)
    assert get_request_ids(queries.pop_ready_batch({}, limit=9)) == ["a", "b"]
    for request_id in ("a", "queued", "unknown"):
        queries.add(Query(request_id, cancel=True))
    assert get_request_ids(refused) == ["queued"] and not queries.batch_cancelled.is_set()
    queries.add(Query("b", cancel=True))
    assert queries.batch_cancelled.is_set()
    queries.add(Query("next"))
    assert queries.pop_ready_batch({}, limit=9) == [Query("next")] and not queries.batch_cancelled.is_set()


def test_total_offset_count_is_bounded():
    refused = []
    queries = pending.PendingQueries(refused.append)
    for name in "abc":
        queries.add(Query(name, offsets=dict.fromkeys(range(pending.MAX_PENDING_OFFSETS // 2), 1)))
    assert get_request_ids(refused) == ["a"]


def test_queries_with_equal_options_are_batched():
    queries = pending.PendingQueries([].append)
    for name, k in zip("abcd", (3, 5, 3, 5), strict=True):
        queries.add(Query(name, k=k))
    assert [get_request_ids(queries.pop_ready_batch({}, limit=9)) for _ in range(3)] == [
        ["a", "c"],
        ["b", "d"],
        [],
    ]


def test_only_expired_queries_are_refused():
    refused = []
    queries = pending.PendingQueries(refused.append)
    queries.add(Query("expired", offsets={0: 1, 3: 10}, timeout=1e-9))
    queries.add(Query("no-timeout", offsets={3: 10}))
    queries.expire_queries(lambda query: leader.describe_lag({0: 1, 3: 4}, query.offsets, shard_count=2))
    assert get_request_ids(refused) == ["expired"]
    assert "shard 1 lags: partition 3 has reached offset 4, not 10" in refused[0].error


def test_queries_for_different_groups_are_not_batched():
    queries = pending.PendingQueries([].append)
    for name, group in zip("abc", ("north", None, "north"), strict=True):
        queries.add(Query(name, k=3, group=group))
    assert get_request_ids(queries.pop_ready_batch({}, limit=9)) == ["a", "c"]
