"""The routes under /api/page/, which only the live page uses."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

import msgspec
from aiohttp import web

from streamproc.client.history import describe_missing_history, parse_time
from streamproc.config import Config
from streamproc.monitoring.monitor import Monitor
from streamproc.protocol import Clustering, resolve_key
from streamproc.web.clusterings import ClusteringParameters, ClusteringReader
from streamproc.web.keys import KeyListParameters, list_keys
from streamproc.web.limits import run_in_daemon_thread
from streamproc.web.messages import create_json_response, parse_parameters
from streamproc.web.queries import QueryApi
from streamproc.web.status import build_status

if TYPE_CHECKING:
    from streamproc.web.renderer import ViewRenderer


class _StatusParameters(msgspec.Struct):
    key: str | None = None


class _ViewParameters(ClusteringParameters):
    step: Literal["earlier", "later"] | None = None  # the nearest clustering strictly before or after `at`


class PageApi:
    def __init__(
        self,
        config: Config,
        monitor: Monitor,
        reader: ClusteringReader,
        queries: QueryApi,
        describe_unreadiness: Callable[[], str | None],
    ) -> None:
        self._config = config
        self._monitor = monitor
        self._reader = reader
        self._queries = queries
        self._describe_unreadiness = describe_unreadiness
        self._renderer: ViewRenderer | None = None
        self._render_lock = asyncio.Lock()

    async def get_status(self, request: web.Request) -> web.Response:
        """Return the worker's status, and a version that changes whenever the live view of `key` does."""
        key = parse_parameters(request, _StatusParameters).key
        monitor = self._reader.poll_monitor()
        history = monitor and monitor.get_history(key)
        state, rates = self._monitor.get_state(), self._monitor.compute_rates()
        clustering = history.clustering if history else None
        reply = {
            "stream": self._config.name,
            "key_by": self._config.key_by,
            "status": build_status(self._config, state, rates, self._describe_unreadiness(), clustering),
            "version": clustering and f"{clustering.sequence} {clustering.time}",
            "has_coreset": monitor is self._monitor,
        }
        return create_json_response(reply)

    async def get_keys(self, request: web.Request) -> web.Response:
        parameters = parse_parameters(request, KeyListParameters)
        histories = (await self._reader.load_monitor()).get_key_histories()
        return create_json_response(await run_in_daemon_thread(lambda: list_keys(histories, parameters)))

    async def get_view(self, request: web.Request) -> web.Response:
        """Return the view of the latest clustering or, with `at`, of a past one."""
        parameters = parse_parameters(request, _ViewParameters)
        key = resolve_key(parameters.key, self._config.key_by)
        if parameters.at is not None:
            clustering = await self._find_clustering(key, parameters.at, parameters.step)
            return await self._render_view(lambda renderer: renderer.render_snapshot(clustering, None))
        monitor = await self._reader.load_monitor()
        history = self._reader.require_history(monitor, key)
        return await self._render_view(lambda renderer: renderer.render_latest(monitor, history))

    async def post_view(self, request: web.Request) -> web.Response:
        """Answer a query, and return the view of the answer."""
        answer = await self._queries.answer_page_query(request)
        monitor = self._monitor if self._reader.is_publishing() else None
        return await self._render_view(
            lambda renderer: renderer.render_snapshot(
                answer, monitor.load_coreset(answer.key) if monitor else None
            )
        )

    async def _find_clustering(self, key: str | None, at_text: str, step: str | None) -> Clustering:
        at = parse_time(at_text) - timedelta(microseconds=step == "earlier")
        current, following = await self._reader.find_clusterings(key, at)
        if clustering := following if step == "later" else current:
            return clustering
        raise web.HTTPNotFound(
            text=f"no {step} clustering is retained" if step else describe_missing_history(at, following)
        )

    async def _render_view(self, render: Callable[[ViewRenderer], bytes]) -> web.Response:
        """Render one view at a time. The shield keeps the lock until the thread ends, if the client leaves."""

        def load_and_render() -> bytes:
            from streamproc.web.renderer import ViewRenderer  # loads numba, which must not delay the probes

            self._renderer = self._renderer or ViewRenderer()
            return render(self._renderer)

        await self._render_lock.acquire()
        task = asyncio.create_task(run_in_daemon_thread(load_and_render))
        task.add_done_callback(lambda _task: self._render_lock.release())
        return create_json_response(await asyncio.shield(task))
