"""Clustering under constraints: quality against exact answers and peers, and time against a plain query."""

from collections.abc import Iterator

from benchmarks.constraints import balanced, facility_location, robust
from benchmarks.measuring import Options, Table


def measure_tables(options: Options) -> Iterator[Table]:
    for module in (balanced, robust, facility_location):
        yield from module.measure_tables(options)
