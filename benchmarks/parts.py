"""The parts of the suite. Separate from the runner, because a new process cannot import from __main__."""

from importlib import import_module

from benchmarks.measuring import Options, Table
from benchmarks.report import format_markdown

PARTS = (
    "insertion",
    "kafka",
    "decoding",
    "commands",
    "compilation",
    "engines",
    "solving",
    "refits",
    "embeddings",
    "memory",
    "accuracy",
    "constraints",
    "methods",
    "keys",
    "drift",
)


def measure_part(part: str, options: Options) -> list[Table]:
    """Run a part. Each table is printed when it is ready, so a later failure does not hide it."""
    tables = []
    for table in import_module(f"benchmarks.{part}").measure_tables(options):
        print(format_markdown(table), end="\n\n", flush=True)
        tables.append(table)
    return tables
