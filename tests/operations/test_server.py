from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from aiohttp import web

from streamproc.config_tables import WebSettings
from streamproc.errors import UserError
from streamproc.web.server import serve_http


def http_get(url, **headers):
    try:
        response = build_opener(ProxyHandler({})).open(Request(url, headers=headers), timeout=100)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


async def get_hello(_request):
    return web.Response(text="hello")


ROUTES = [web.get("/", get_hello)]


def test_only_allowed_host_names_are_served():
    with serve_http(WebSettings(port=0, allowed_hosts=("Proxy.example",)), ROUTES) as address:
        assert address.startswith("http://127.0.0.1:")
        for host in ("localhost:1", "127.0.0.1", "[::1]:80", "proxy.example"):
            assert http_get(address, Host=host) == (200, "hello")
        for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", "[", ""):
            assert http_get(address, Host=host)[0] in (400, 403)


def test_default_port_in_use_falls_back_to_a_free_port(own_port, monkeypatch):
    monkeypatch.setattr("streamproc.web.server.DEFAULT_PORT", own_port)
    with serve_http(WebSettings(port=own_port), ROUTES) as address:
        assert not address.endswith(f":{own_port}")
        assert http_get(address) == (200, "hello")


def test_configured_port_in_use_is_an_error(own_port):
    with (
        pytest.raises(UserError, match=f"port {own_port}.*WEB_PORT"),
        serve_http(WebSettings(port=own_port), ROUTES),
    ):
        pass
