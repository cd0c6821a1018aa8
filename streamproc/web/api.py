"""The route table of the live page and the HTTP API."""

from collections.abc import Callable

from aiohttp import web

from streamproc.config import Config
from streamproc.monitoring.monitor import Monitor
from streamproc.web.assets import create_asset_routes
from streamproc.web.backends import StreamBackend
from streamproc.web.clusterings import ClusteringReader
from streamproc.web.messages import create_json_response
from streamproc.web.openapi import build_openapi_document
from streamproc.web.page import PageApi
from streamproc.web.queries import QueryApi


def create_page_routes(
    config: Config, monitor: Monitor, backend: StreamBackend, describe_unreadiness: Callable[[], str | None]
) -> list[web.RouteDef]:
    """Return the routes of the live page and of /api/. `serve_http` controls access to them.

    Args:
        config: The stream's configuration.
        monitor: The source of the status and, on the leader, of the latest clusterings.
        backend: The source of answers, of past clusterings, and of the latest ones on other workers.
        describe_unreadiness: Returns why the worker is not ready, or None if it is.
    """
    reader = ClusteringReader(config, monitor, backend)
    queries = QueryApi(config, monitor, backend, reader)
    page = PageApi(config, monitor, reader, queries, describe_unreadiness)
    return [
        *create_asset_routes(),
        web.get("/api/openapi.json", _get_openapi_document),
        web.get("/api/clustering", reader.get_clustering),
        web.get("/api/queries", queries.get_queries),
        web.post("/api/queries", queries.post_query),
        web.delete("/api/queries/{request_id:.+}", queries.delete_query),
        web.get("/api/page/status", page.get_status),
        web.get("/api/page/keys", page.get_keys),
        web.get("/api/page/view", page.get_view),
        web.post("/api/page/view", page.post_view),
    ]


async def _get_openapi_document(_request: web.Request) -> web.Response:
    return create_json_response(build_openapi_document())
