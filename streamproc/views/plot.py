"""A clustering as a PNG."""

from pathlib import Path

from sketches import Coreset
from sketches.plotting.figure import FIGURE_INCHES, PLAIN_TEXT
from streamproc.errors import UserError
from streamproc.protocol import Clustering
from streamproc.results import result_of


def write_plot(path: str | Path, clustering: Clustering, coreset: Coreset | None) -> None:
    """Write a plot of the centres, over `coreset` if it is given. Raises `UserError` if writing fails."""
    from matplotlib.figure import Figure

    figure = Figure(FIGURE_INCHES, dpi=150, layout="constrained")
    axes = result_of(clustering).plot(coreset, ax=figure.subplots())
    title = (
        f"{clustering.stream}: {clustering.points:,} points, {clustering.objective} with k = {clustering.k}"
    )
    axes.set_title(title, loc="left").set(**PLAIN_TEXT)
    try:
        figure.savefig(path, format="png")
    except OSError as error:
        raise UserError(f"cannot write the plot to {path}: {error.strerror}; choose another path") from None
