"""The routes under /api/queries, which submit, list and cancel queries."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from aiohttp import web

from streamproc.config import Config
from streamproc.errors import InvalidQueryError
from streamproc.monitoring.monitor import Monitor
from streamproc.protocol import Answer, ClusterChoice, Query, convert_query, encode, resolve_key
from streamproc.web.backends import StreamBackend, solve_published_coreset
from streamproc.web.clusterings import ClusteringReader
from streamproc.web.limits import RequestLimiter
from streamproc.web.messages import create_json_response, parse_parameters, read_json_object

MAX_FORWARDED_QUERIES = 16


class RunningQuery(msgspec.Struct):
    """A query that this worker has accepted and not yet answered."""

    request_id: str
    k: ClusterChoice | None
    seconds: float  # since it arrived
    from_page: bool


class _NoParameters(msgspec.Struct):
    pass


class _Submission(NamedTuple):
    query: Query
    started_at: float
    from_page: bool
    cancelled: threading.Event


class QueryApi:
    """Tracks the queries that this worker's HTTP clients wait for. Use it only on the event loop."""

    def __init__(
        self, config: Config, monitor: Monitor, backend: StreamBackend, reader: ClusteringReader
    ) -> None:
        self._config = config
        self._monitor = monitor
        self._backend = backend
        self._reader = reader
        self._submissions: dict[str, _Submission] = {}
        self._api_limiter = RequestLimiter("queries", MAX_FORWARDED_QUERIES)
        self._page_limiter = RequestLimiter("the page's queries", 1)
        self._cancel_limiter = RequestLimiter("cancellations", MAX_FORWARDED_QUERIES)

    async def post_query(self, request: web.Request) -> web.Response:
        query = await self._parse_query(request)
        self._reader.require_kafka()
        return create_json_response(encode(await self._run_query(query, self._backend.run_query, False)))

    async def answer_page_query(self, request: web.Request) -> Answer:
        """Answer from the coreset that the page shows. A worker that has none forwards the query."""
        query = await self._parse_query(request)
        if self._reader.is_publishing():
            solve = partial(solve_published_coreset, self._config, self._monitor)
            return await self._run_query(query, solve, True)
        self._reader.require_kafka()
        return await self._run_query(query, self._backend.run_query, True)

    async def get_queries(self, request: web.Request) -> web.Response:
        parse_parameters(request, _NoParameters)
        now = time.monotonic()
        return create_json_response(
            [
                RunningQuery(request_id, each.query.k, round(now - each.started_at, 1), each.from_page)
                for request_id, each in self._submissions.items()
            ]
        )

    async def delete_query(self, request: web.Request) -> web.Response:
        parse_parameters(request, _NoParameters)
        request_id = convert_query({"request_id": request.match_info["request_id"]}).request_id
        if submission := self._submissions.get(request_id):
            submission.cancelled.set()
        else:
            self._reader.require_kafka()
            await self._cancel_limiter.run_call(lambda: self._backend.cancel_query(request_id))
        return web.Response(status=202)

    async def _parse_query(self, request: web.Request) -> Query:
        parse_parameters(request, _NoParameters)
        query = convert_query({"request_id": uuid.uuid4().hex} | await read_json_object(request))
        resolve_key(query.key, self._config.key_by)
        if query.cancel:
            raise InvalidQueryError("to cancel a query over HTTP, send DELETE /api/queries/REQUEST_ID")
        return query

    async def _run_query(
        self, query: Query, solve: Callable[[Query, threading.Event], Answer], from_page: bool
    ) -> Answer:
        if query.request_id in self._submissions:
            raise web.HTTPConflict(
                text=f"the request_id {query.request_id!r} is in use; omit it or choose another"
            )
        cancelled = threading.Event()
        limiter = self._page_limiter if from_page else self._api_limiter
        answer = limiter.start_call(lambda: solve(query, cancelled))
        self._submissions[query.request_id] = _Submission(query, time.monotonic(), from_page, cancelled)
        try:
            return await asyncio.wrap_future(answer)
        except InvalidQueryError as error:
            raise web.HTTPUnprocessableEntity(text=str(error)) from None
        finally:
            cancelled.set()  # stops the solve if the client has disconnected
            del self._submissions[query.request_id]
