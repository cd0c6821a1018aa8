"""The options that `cluster`, `query` and `init` share: a query, and the outputs for its result."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamproc.cli import options
from streamproc.cli.display import print_clustering
from streamproc.cli.output_files import create_output_option, open_output_file
from streamproc.errors import UserError
from streamproc.protocol import (
    MAX_ISOLATED,
    MAX_TYPICAL,
    Clustering,
    QueryOptions,
    SolverOptions,
    make_query_options,
)

if TYPE_CHECKING:
    from sketches import Coreset

_POINT_FILE_PARAMETERS = {"centers": "centers", "fixed": "fixed_file", "candidates": "candidates_file"}


@dataclass(frozen=True)
class QueryFlags:
    """The values of `query_flags`. `point_files` has the paths for `centers`, `fixed` and `candidates`."""

    query: QueryOptions
    point_files: Mapping[str, str]

    @classmethod
    def from_cli_options(
        cls, cli_options: options.CliOptions, columns: Sequence[int] | None = None
    ) -> QueryFlags:
        """Validate the flags. `columns` are the indices of the coordinates to cluster, or None for all.

        Raises:
            click.UsageError, UserError: If the flags conflict or exceed a limit.
        """
        point_files = {
            field: str(path)
            for field, name in _POINT_FILE_PARAMETERS.items()
            if (path := cli_options.get(name))
        }
        if "centers" in point_files and cli_options["k"]:
            raise click.UsageError("--centers are measured as they are, so they decide k; leave --k out")
        names = (*SolverOptions.__struct_fields__, "curve", "isolated", "typical", "unconstrained")
        fields = {name: cli_options[name] for name in names if name in cli_options}
        return cls(
            make_query_options(**fields, group=cli_options.get("only_group"), columns=columns), point_files
        )

    def load_query(
        self, columns: Sequence[str] | None, dim: int, metric: str, latitude_first: bool = False
    ) -> QueryOptions:
        """Return the query with the points in `point_files`. See `add_point_files` for the parameters."""
        if not self.point_files:
            return self.query
        from streamproc.files.centers import add_point_files  # loads Arrow, which a plain query does not need

        return add_point_files(self.query, self.point_files, columns, dim, metric, latitude_first)


@dataclass(frozen=True)
class OutputFlags:
    """The values of `output_flags`."""

    as_json: bool
    plot: Path | None
    geojson: Path | None
    save_centers: Path | None

    def check_geojson_columns(self, metric: str, columns: Sequence[str] | None) -> None:
        """Raise `UserError` if --geojson is set and the coordinates have no longitude and latitude."""
        if self.geojson:
            from streamproc.views.geojson import find_coordinate_columns

            find_coordinate_columns(metric, columns or ())

    def write_outputs(self, clustering: Clustering, load_coreset: Callable[[], Coreset | None]) -> None:
        """Print `clustering` and then write the files, so that a failed write does not lose the result."""
        print_clustering(clustering, self.as_json)
        if self.geojson:
            from streamproc.views.geojson import write_geojson

            write_geojson(self.geojson, clustering)
        if self.save_centers:
            _write_centers(self.save_centers, clustering)
        if self.plot:
            from streamproc.views.plot import write_plot

            write_plot(self.plot, clustering, load_coreset())


def _write_centers(path: Path, clustering: Clustering) -> None:
    import numpy as np

    try:
        with open_output_file(path) as file:
            np.save(file, np.array([cluster.center for cluster in clustering.clusters], float))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; choose another --save-centers") from None


def _parse_range(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    try:
        first, last = map(int, re.split(r"\.\.|[-:,]", text))
    except ValueError:
        raise click.BadParameter("write the first and the last k, such as 2-20") from None
    return first, last


query_flags = options.combine_options(
    options.solver_flags,
    click.option("--only-group", metavar="NAME", help="Cluster only the points of this group."),
    click.option(
        "--centers",
        type=options.POINT_FILE,
        help="Evaluate these centres instead of searching: a saved clustering, or a file of points.",
    ),
    click.option(
        "--curve",
        metavar="FIRST-LAST",
        callback=_parse_range,
        help="Also report the cost at each of these k.",
    ),
    click.option(
        "--isolated", type=click.IntRange(1, MAX_ISOLATED), help="Also list this many most isolated points."
    ),
    click.option(
        "--typical",
        type=click.IntRange(1, MAX_TYPICAL),
        help="Also list this many points nearest to each centre.",
    ),
)
output_flags = options.combine_options(
    options.json_option,
    create_output_option(
        "--save-centers", "Also write the centres as a NumPy array, in the order of their ids.", "NPY"
    ),
    create_output_option("--plot", "Also draw the clusters.", "PNG"),
    create_output_option("--geojson", "Also write the centres as a map layer."),
)
