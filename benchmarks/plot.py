"""Plots the first table of the insertion benchmark."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measuring import Table
from benchmarks.report import format_cell

STREAMPROC_COLOR, PEER_COLOR = "#1f63b5", "#a5abb3"
LABEL_COLUMN_COUNT = 3  # the columns before the rates: data, d, points


def draw_rates(table: Table, path: Path) -> None:
    """Save to `path` one bar chart for each generated data set, each with its own scale."""
    rows = [row for row in table.rows if row[0] == "generated"]
    rate_columns = [i for i in range(LABEL_COLUMN_COUNT, len(table.header)) if rows[0][i] is not None]
    names = [table.header[i] for i in rate_columns]
    colors = [STREAMPROC_COLOR if name.startswith(("insert", "delete")) else PEER_COLOR for name in names]
    names = [
        f"streamproc: {name}" if color == STREAMPROC_COLOR else name
        for name, color in zip(names, colors, strict=True)
    ]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True, squeeze=False)[0], rows, strict=True):
        rates = [row[i] for i in rate_columns]
        axes.bar_label(axes.barh(names, rates, color=colors), list(map(format_cell, rates)), padding=3)
        axes.set(xticks=[], xlim=(0, 1.25 * max(rates)), ylim=(len(names) - 0.5, -0.5))
        axes.set_title(f"d = {row[1]}", loc="left")
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Million points a second on one thread (longer is faster; each panel has its own scale)")
    figure.savefig(path, dpi=110)
