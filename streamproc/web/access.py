"""Access control for the HTTP server: host names, the `page` setting and the bearer token.

Access is denied by default, so a new route is protected unless it is listed here.
"""

import hmac
import ipaddress
import socket

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from streamproc.config_tables import WebSettings

PROBE_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})  # they expose no points


def is_page_enabled(settings: WebSettings, bound_address: str) -> bool:
    """Return whether to serve the live page on a socket that is bound to the IP address `bound_address`."""
    return ipaddress.ip_address(bound_address).is_loopback if settings.page is None else settings.page


def create_access_guard(page_enabled: bool, token: str | None) -> Middleware:
    """Return a middleware that protects every path except `PROBE_PATHS`.

    Args:
        page_enabled: If false, those paths return 404.
        token: If given, those paths require it as a bearer token. The page's static files are exempt, because
            they hold no data and a browser needs them to prompt for the token.
    """

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in PROBE_PATHS:
            return await handler(request)
        if not page_enabled:
            raise web.HTTPNotFound(
                text="this worker serves only /healthz, /readyz and /metrics. The live page shows real points; "
                "to enable it, set page = true and a token under [web]\n"
            )
        if request.method not in ("GET", "HEAD") and request.headers.get("Sec-Fetch-Site") not in (
            None,
            "same-origin",
        ):
            raise web.HTTPForbidden(text="cross-origin requests are not allowed\n")
        is_static = request.path == "/" or request.path.startswith("/static/")
        if token is not None and not is_static and not _has_token(request, token):
            raise web.HTTPUnauthorized(
                text="send the [web] token in the header `Authorization: Bearer TOKEN`\n",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return await handler(request)

    return check_access


def create_host_guard(settings: WebSettings) -> Middleware:
    """Return a middleware that rejects unknown host names, which prevents DNS rebinding.

    It applies to every bound address, because a container's 0.0.0.0 is often mapped to the host's loopback.
    """
    allowed_names = {
        name.lower() for name in ("localhost", socket.gethostname(), settings.host, *settings.allowed_hosts)
    }

    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            host = (request.url.host or "").rstrip(".")
            if host not in allowed_names and "*" not in allowed_names:
                ipaddress.ip_address(host)
        except ValueError:
            raise web.HTTPForbidden(text="unknown host name; add it to allowed_hosts under [web]\n") from None
        return await handler(request)

    return check_host


def _has_token(request: web.Request, token: str) -> bool:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    credentials = credentials.strip()
    return scheme.lower() == "bearer" and credentials.isascii() and hmac.compare_digest(credentials, token)
