"""Parsing of API requests, and encoding of responses and errors."""

from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from streamproc.errors import InvalidQueryError, UserError
from streamproc.protocol import MAX_QUERY_BYTES

_MAX_ERROR_LENGTH = 300


def parse_parameters[T: msgspec.Struct](request: web.Request, parameter_type: type[T]) -> T:
    """Convert the query string to `parameter_type`. An unknown or repeated parameter is an error."""
    allowed_names = parameter_type.__struct_fields__
    for name in request.query:
        if name not in allowed_names:
            remedy = f"the parameters are {', '.join(allowed_names)}" if allowed_names else "it takes none"
            raise InvalidQueryError(f"{request.path} has no parameter {name[:60]!r}; {remedy}")
        if len(request.query.getall(name)) > 1:
            raise InvalidQueryError(f"the parameter {name!r} is repeated; give it once")
    try:
        return msgspec.convert(dict(request.query), parameter_type, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidQueryError(f"invalid parameter: {error}".replace("`$.", "`")) from None


async def read_json_object(request: web.Request) -> dict[str, Any]:
    """Return the body of `request`, which must be a JSON object of at most `MAX_QUERY_BYTES`."""
    # A cross-origin page can send JSON only after a CORS preflight, which this server never grants.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(
            text='send Content-Type: application/json, and a body such as {"k": 8}'
        )
    if (size := request.content_length or 0) > MAX_QUERY_BYTES:
        raise web.HTTPRequestEntityTooLarge(
            MAX_QUERY_BYTES,
            size,
            text=f"the body has {size:,} bytes, and the limit is {MAX_QUERY_BYTES:,}; give fewer centres or sites",
        )
    try:
        return msgspec.json.decode((await request.read()).removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidQueryError(
            f'the body must be a JSON object such as {{"k": 8}}: {str(error)[:_MAX_ERROR_LENGTH]}'
        ) from None


def create_json_response(value: object, status: int = 200) -> web.Response:
    """Encode `value` as JSON, unless it is bytes that already are."""
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


@web.middleware
async def encode_api_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Return every failure under /api/ as a JSON object with the field `error`."""
    try:
        return await handler(request)
    except web.HTTPError as error:
        if not request.path.startswith("/api/"):
            raise
        response = create_json_response({"error": (error.text or error.reason).strip()}, error.status)
        response.headers.update(
            {name: value for name, value in error.headers.items() if name != "Content-Type"}
        )
        return response
    except UserError as error:
        return create_json_response(
            {"error": str(error)}, 400 if isinstance(error, InvalidQueryError) else 503
        )
