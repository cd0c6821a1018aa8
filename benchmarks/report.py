"""Tables as Markdown, and each part's section of the benchmarks page."""

import os
import platform
import re
from numbers import Integral, Real
from pathlib import Path

from cpuinfo import get_cpu_info

from benchmarks.measuring import Table


def format_cell(value: object) -> str:
    """Counts in full, and measurements to three digits."""
    if value is None:
        return "–"
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, Real):
        return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
    return str(value).replace("|", r"\|")


def format_markdown(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(format_cell, row)) + " |" for row in [table.header, *table.rows])
    rule = "|" + "---|" * len(table.header)
    return "\n".join([f"### {table.title}", "", table.method, "", header, rule, *rows])


def describe_machine() -> str:
    info = get_cpu_info()
    processor = info.get("brand_raw", platform.machine())
    if vectors := [name for name in ("avx512f", "avx2") if name in info.get("flags", ())]:
        processor += (
            f" with {vectors[0].upper()}"  # cloud machines give no model, and the ratios depend on this
        )
    return f"{os.cpu_count()} cores of {processor}, {platform.system()}, Python {platform.python_version()}"


def rewrite_section(page: Path, part: str, tables: list[Table], command: str) -> None:
    """Replace the text between the part's two markers. A part without markers is appended."""
    start, end = f"<!-- {part} -->", f"<!-- /{part} -->"
    section = "\n\n".join(
        [start, f"`{command}` on {describe_machine()}.", *map(format_markdown, tables), end]
    )
    text = page.read_text("utf-8") if page.exists() else "# Benchmarks\n"
    text, found = re.subn(f"{start}.*?{end}", lambda _: section, text, flags=re.DOTALL)
    page.write_text(text if found else f"{text}\n## {part.capitalize()}\n\n{section}\n", "utf-8")
