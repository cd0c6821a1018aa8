"""Conversion between the solver's results and clustering records, and the operations that use both."""

from streamproc.results.assignment import assign_clusters
from streamproc.results.query import QUERY_ERRORS, execute_query, select_coreset
from streamproc.results.records import (
    build_empty_record,
    build_record,
    extract_previous,
    restore_previous,
    result_of,
)

__all__ = [
    "QUERY_ERRORS",
    "assign_clusters",
    "build_empty_record",
    "build_record",
    "execute_query",
    "extract_previous",
    "restore_previous",
    "result_of",
    "select_coreset",
]
