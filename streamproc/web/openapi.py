"""The OpenAPI description of the HTTP server. `streamproc schema openapi` prints it."""

from typing import Any

import msgspec

from streamproc import protocol
from streamproc.web.limits import MAX_REQUESTS_PER_SECOND
from streamproc.web.queries import RunningQuery

type JsonObject = dict[str, Any]

API_VERSION = "1"
_ERROR_DESCRIPTIONS = {
    400: "A parameter or the body is invalid or unknown.",
    401: "The worker has a token, and the request lacks it.",
    403: "The host name is not allowed, or the request is from another site's page.",
    404: "No clustering of this key or time is retained, or the API is disabled.",
    409: "Another running query has this request_id.",
    413: f"The body has more than {protocol.MAX_QUERY_BYTES:,} bytes.",
    415: "The body is not application/json.",
    422: "The query was refused or cancelled. The error gives the reason.",
    429: f"Too many requests are running, or over {MAX_REQUESTS_PER_SECOND} arrived in a second. See Retry-After.",
    503: "Kafka does not answer, there is no clustering yet, or no answer arrived within the timeout.",
}


class ApiError(msgspec.Struct):
    """The body of every failed request under /api/."""

    error: str


def build_openapi_document() -> JsonObject:
    """Return the OpenAPI 3.1 document. Its schemas are generated from the types that the server encodes."""
    types = (protocol.Query, protocol.Answer, protocol.Clustering, list[RunningQuery], ApiError)
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    query, answer, clustering, running_queries, error = references
    schemas["Query"]["required"].remove("request_id")  # the server generates one
    del schemas["Query"]["properties"]["cancel"]

    def describe_responses(description: str, schema: JsonObject | None, *error_statuses: int) -> JsonObject:
        errors = {
            str(status): _describe_body(_ERROR_DESCRIPTIONS[status], error)
            for status in sorted({400, 401, 403, 404, *error_statuses})
        }
        return (
            {"200": _describe_body(description, schema)} if schema else {"202": {"description": description}}
        ) | errors

    paths = {
        "/api/clustering": {
            "get": {
                "operationId": "getClustering",
                "summary": "Get the latest scheduled clustering, or the one that was current at a time.",
                "parameters": [
                    _describe_parameter("key", "query", "The value of key_by. A keyed stream requires it."),
                    _describe_parameter("at", "query", "An ISO 8601 time. The default zone is UTC."),
                ],
                "responses": describe_responses(
                    "The record from the clusterings topic.", clustering, 429, 503
                ),
            }
        },
        "/api/queries": {
            "post": {
                "operationId": "runQuery",
                "summary": "Cluster every event written so far. Closing the connection cancels the query.",
                "requestBody": _describe_body("A query record.", query) | {"required": True},
                "responses": describe_responses("The answer.", answer, 409, 413, 415, 422, 429, 503),
            },
            "get": {
                "operationId": "listQueries",
                "summary": "List the queries that this worker's HTTP clients are waiting for.",
                "responses": describe_responses("The queries, oldest first.", running_queries),
            },
        },
        "/api/queries/{request_id}": {
            "delete": {
                "operationId": "cancelQuery",
                "summary": "Cancel a query, whichever worker or client submitted it.",
                "parameters": [_describe_parameter("request_id", "path", "The query's request_id.")],
                "responses": describe_responses(
                    "The query will stop, if it is still running.", None, 429, 503
                ),
            }
        },
        "/api/openapi.json": {
            "get": {
                "operationId": "getOpenApiDocument",
                "summary": "Get this document.",
                "responses": describe_responses("This document.", {"type": "object"}),
            }
        },
        "/healthz": _describe_probe("getHealth", "Check that no shard has stalled.", 200, 503),
        "/readyz": _describe_probe(
            "getReadiness", "Check that the worker has started and reaches Kafka.", 200, 503
        ),
        "/metrics": _describe_probe("getMetrics", "Get the Prometheus metrics.", 200),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "streamproc worker", "version": API_VERSION},
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_body(description: str, schema: JsonObject) -> JsonObject:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _describe_parameter(name: str, location: str, description: str) -> JsonObject:
    parameter = {"name": name, "in": location, "description": description, "schema": {"type": "string"}}
    return parameter | {"required": location == "path"}


def _describe_probe(operation_id: str, summary: str, *statuses: int) -> JsonObject:
    content = {"text/plain": {"schema": {"type": "string"}}}
    responses = {
        str(status): {
            "description": "Success." if status == 200 else "The reason for the failure.",
            "content": content,
        }
        for status in statuses
    }
    return {"get": {"operationId": operation_id, "summary": summary, "security": [], "responses": responses}}
