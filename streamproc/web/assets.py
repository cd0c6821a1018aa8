"""The page's static files: its own, the plotting library's and the base map."""

from importlib.metadata import distribution
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from streamproc.views import COUNTRIES_PATH

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_BOKEH_FILES = ("bokeh.min.js", "bokeh-api.min.js")
# The system's MIME table is not used, because browsers refuse a module script that it labels wrongly.
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


def create_asset_routes() -> list[web.RouteDef]:
    """Return the routes of / and of every file under /static/."""
    paths = [path for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _CONTENT_TYPES]
    # Locating the files through the package's metadata avoids importing it.
    bokeh_directory = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    paths += [bokeh_directory / name for name in _BOKEH_FILES]
    countries_headers = {"Content-Type": "application/geo+json", "Content-Encoding": "gzip"}
    return [
        web.get("/", _create_file_handler(_STATIC_DIRECTORY / "index.html")),
        web.get("/static/countries.geojson", _create_file_handler(COUNTRIES_PATH, countries_headers)),
        *(web.get(f"/static/{path.name}", _create_file_handler(path)) for path in paths),
    ]


def _create_file_handler(path: Path, headers: dict[str, str] | None = None) -> Handler:
    headers = headers or {"Content-Type": _CONTENT_TYPES[path.suffix]}

    async def get_file(_request: web.Request) -> web.FileResponse:
        return web.FileResponse(path, headers=headers)

    return get_file
