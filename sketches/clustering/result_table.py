"""A clustering as a table with one row for each cluster, for data frames and notebooks."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

MAX_HTML_ROWS, MAX_HTML_COLUMNS = 20, 14


def name_center_columns(columns: Sequence[str] | None, dim: int, used_names: Sequence[str]) -> list[str]:
    """Return `columns`, or x1, x2, ... without them. All get a prefix if any is among `used_names`."""
    names = list(columns or (f"x{index + 1}" for index in range(dim)))
    return [f"center_{name}" for name in names] if set(names) & set(used_names) else names


def format_html(summary: str, table: Mapping[str, np.ndarray], warnings: Sequence[str]) -> str:
    """Return the first rows and columns of `table` between `summary` and `warnings`. All text is escaped."""
    names, row_count = list(table)[:MAX_HTML_COLUMNS], len(next(iter(table.values())))
    rows = zip(*(table[name][:MAX_HTML_ROWS].tolist() for name in names), strict=True)
    header = "".join(f"<th>{escape(name)}</th>" for name in names)
    body = "".join(f"<tr>{''.join(map(_format_cell, row))}</tr>" for row in rows)
    notes = [f"Warning: {warning}" for warning in warnings]
    if row_count > MAX_HTML_ROWS or len(table) > MAX_HTML_COLUMNS:
        notes.insert(0, f"to_frame() has all {row_count:,} clusters and {len(table) - 1:,} columns.")
    footer = "".join(f"<p>{escape(note)}</p>" for note in notes)
    # The classes stop Jupyter from typesetting the text between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(summary)}</p>'
        f'<table class="dataframe"><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>{footer}</div>'
    )


def _format_cell(value: object) -> str:
    text = "" if value is None else f"{value:,.7g}" if isinstance(value, float) else str(value)
    return f"<td>{escape(text)}</td>"
