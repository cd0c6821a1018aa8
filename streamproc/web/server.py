"""The HTTP server and its probes. It has its own thread and event loop, so it responds while agents are busy."""

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from streamproc.config_tables import DEFAULT_PORT, WebSettings
from streamproc.errors import ConfigError
from streamproc.monitoring.monitor import Watchdog
from streamproc.protocol import MAX_QUERY_BYTES
from streamproc.web.access import create_access_guard, create_host_guard, is_page_enabled
from streamproc.web.messages import encode_api_errors

log = logging.getLogger(__name__)

_SECURITY_HEADERS = {
    # Bokeh styles its plots with <style> elements. It needs no inline script and no eval.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "style-src-attr 'none'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@contextmanager
def serve_http(settings: WebSettings, routes: Iterable[web.AbstractRouteDef]) -> Iterator[str]:
    """Serve `routes` during a `with` block, under the access rules of `settings`, and yield the base URL.

    Raises:
        ConfigError: The address cannot be bound.
    """
    with _create_listener(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        page_enabled = is_page_enabled(settings, host)
        if not page_enabled and settings.page is None:
            log.info("The live page is off, since %s is not a loopback address; see page under [web]", host)
        guards = [create_host_guard(settings), create_access_guard(page_enabled, settings.token)]
        app = web.Application(middlewares=[encode_api_errors, *guards], client_max_size=MAX_QUERY_BYTES)
        app.add_routes(routes)
        app.on_response_prepare.append(_add_security_headers)
        logging.getLogger("aiohttp.server").addFilter(_is_safe_to_log)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0, handler_cancellation=True)
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="streamproc-web", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
            asyncio.run_coroutine_threadsafe(web.SockSite(runner, listener).start(), loop).result()
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def create_probe_routes(watchdog: Watchdog, registry: CollectorRegistry) -> list[web.RouteDef]:
    """Return the routes /healthz, /readyz and /metrics."""

    async def get_health(_request: web.Request) -> web.Response:
        return _create_probe_response(watchdog.describe_stall())

    async def get_readiness(_request: web.Request) -> web.Response:
        return _create_probe_response(watchdog.describe_unreadiness())

    async def get_metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    return [
        web.get("/healthz", get_health),
        web.get("/readyz", get_readiness),
        web.get("/metrics", get_metrics),
    ]


def _create_probe_response(failure_reason: str | None) -> web.Response:
    return web.Response(status=503 if failure_reason else 200, text=f"{failure_reason or 'ok'}\n")


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """Drop aiohttp's report of a malformed request. It quotes the invalid line, which may hold the token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def _add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        # Several workers may share a machine. A configured port has no fallback, because probes depend on it.
        if error.errno == errno.EADDRINUSE and port == DEFAULT_PORT:
            log.info("Port %d is in use, perhaps by another worker; using a free port", DEFAULT_PORT)
            return _create_listener(host, 0)
        raise ConfigError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Change host or port under [web]; STREAMPROC_WEB_PORT=0 picks a free port"
        ) from None
