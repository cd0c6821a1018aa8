"""Options that several commands share, and their conversion to dataclasses."""

import glob
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

import click

from sketches.limits import MAX_ID_BYTES, MAX_K
from streamproc.column_names import parse_column_list
from streamproc.config import load_config
from streamproc.config_tables import DEFAULT_K, MAX_SEED, Dtype, Method, Metric
from streamproc.protocol import Objective

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# The values that Click parsed, by parameter name.
type CliOptions = Mapping[str, object]


class _InputPathType(click.Path):
    """A path that exists, "-", or a glob that the shell has not expanded."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if glob.escape(value) != value else super().convert(value, param, ctx)


CLUSTER_COUNT = click.IntRange(1, MAX_K)
FILE = _InputPathType(exists=True, allow_dash=True)
POINT_FILE = click.Path(exists=True, dir_okay=False)
SKETCH_METHODS = get_args(Method)
SUMMARY_METHODS = ("bico", "shindler", "merge-reduce")  # listed here, so that --help loads no kernels
_POSITIVE_FLOAT = click.FloatRange(0, min_open=True)


def build_dataclass[T: DataclassInstance](dataclass_type: type[T], cli_options: CliOptions) -> T:
    """Return a `dataclass_type` whose fields have the values of the `cli_options` with the same names."""
    names = {field.name for field in fields(dataclass_type)}
    return dataclass_type(**{name: value for name, value in cli_options.items() if name in names})


def combine_options(*options: Callable) -> Callable:
    """Return one decorator that adds all `options` to a command, in order."""

    def add_options(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def create_columns_option(default: str) -> Callable:
    """Return the --columns option. `default` describes its absence in the help."""
    return click.option(
        "--columns",
        metavar="A,B",
        callback=lambda _context, _option, text: parse_column_list(text) if text else None,
        help=f"The coordinate columns, by name or by number from 1.  [default: {default}]",
    )


def create_id_option(default: str) -> Callable:
    """Return the --id option. `default` describes its absence in the help."""
    return click.option("--id", metavar="COLUMN", help=f"The column of ids.  [default: {default}]")


def create_mode_option(*modes: str) -> Callable:
    """Return the --mode option, with the choices `modes`."""
    return click.option(
        "--mode",
        type=click.Choice(modes, case_sensitive=False),
        help="How points are removed.  [default: table if a deletion carries no point, or else events]",
    )


def create_method_options(*methods: str) -> Callable:
    """Return the --method option, with the choices `methods`, and the --project option."""
    return combine_options(
        click.option(
            "--method",
            type=click.Choice(methods, case_sensitive=False),
            help="How the points are summarised.  [default: strata]",
        ),
        click.option(
            "--project",
            type=click.IntRange(1),
            metavar="M",
            help="Project the points at random to M coordinates, for a smaller sketch.",
        ),
    )


def _parse_cluster_count(
    context: click.Context, option: click.Parameter, text: str | None
) -> int | str | None:
    if text is None or text.lower() == "auto":
        return text and "auto"
    return CLUSTER_COUNT.convert(text, option, context)


def _create_keyword_or_numbers_parser(*keywords: str) -> Callable:
    def parse_value(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
        if text is None or text.lower() in keywords:
            return text and text.lower()
        try:
            return tuple(map(float, text.split(",")))
        except ValueError:
            raise click.BadParameter(f"write {', '.join(keywords)}, or numbers separated by commas") from None

    return parse_value


def _parse_share(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if 0 < (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise click.BadParameter(f"write a share between 0 and 1, such as 0.02 or 2%, not {text!r}")


paths_argument = click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=FILE)
config_option = click.option(
    "--config",
    envvar="STREAMPROC_CONFIG",
    metavar="FILE",
    callback=lambda _context, _option, path: load_config(path),
    help="The stream's settings. STREAMPROC_* variables override them.  [default: streamproc.toml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print each clustering as a line of JSON.")
decimal_option = click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark.  [default: from the file]"
)
header_option = click.option(
    "--header/--no-header",
    default=None,
    show_default=False,
    help="Whether the first row of a CSV file names the columns.  [default: from the file]",
)

# The fields of `SolverOptions`. `fixed_file` and `candidates_file` are read once the columns are known.
solver_flags = combine_options(
    click.option(
        "--k",
        "-k",
        metavar="N|auto",
        callback=_parse_cluster_count,
        help=f"The number of clusters.  [default: {DEFAULT_K}, unless configured]",
    ),
    click.option(
        "--objective",
        type=click.Choice(get_args(Objective), case_sensitive=False),
        help="The cost to minimise.  [default: k-median, unless configured]",
    ),
    click.option(
        "--outliers", type=click.FloatRange(0), metavar="N", help="Exclude up to N points from the cost."
    ),
    click.option("--min-size", type=click.FloatRange(0), metavar="N", help="The minimum size of a cluster."),
    click.option("--max-size", type=_POSITIVE_FLOAT, metavar="N", help="The maximum size of a cluster."),
    click.option(
        "--fair",
        metavar="[SHARE]",
        is_flag=False,
        flag_value="0.02",
        callback=_parse_share,
        help="Give each group its overall share of every cluster, within SHARE: 0.02, or 2%, if omitted.",
    ),
    click.option(
        "--opening-cost",
        type=_POSITIVE_FLOAT,
        metavar="COST",
        help="The cost of each centre. The solver then chooses k, up to --k.",
    ),
    click.option(
        "--fixed", "fixed_file", type=POINT_FILE, help="Centres that must not move. They count towards k."
    ),
    click.option(
        "--candidates", "candidates_file", type=POINT_FILE, help="The points that centres are chosen from."
    ),
)
# The fields of `ReadOptions`.
read_flags = combine_options(
    create_columns_option("from the file"),
    create_id_option("id"),
    click.option("--weight", metavar="COLUMN", help="The column of weights."),
    click.option("--group", metavar="COLUMN", help="The column of groups."),
    decimal_option,
    header_option,
)
# With the mode and method options, the fields of `SettingOverrides`.
point_flags = combine_options(
    click.option(
        "--metric",
        type=click.Choice(get_args(Metric), case_sensitive=False),
        help="How distance is measured.  [default: from the file]",
    ),
    click.option(
        "--scale",
        default="auto",
        metavar="auto|none|standard|A,B",
        callback=_create_keyword_or_numbers_parser("auto", "none", "standard"),
        help="The divisor of each coordinate. auto standardises columns that differ greatly in spread.",
    ),
    click.option(
        "--fill",
        metavar="mean|median|NUMBER",
        callback=_create_keyword_or_numbers_parser("mean", "median"),
        help="The value of a missing coordinate.  [default: the row is skipped]",
    ),
    click.option(
        "--dtype",
        type=click.Choice(get_args(Dtype)),
        help="How coordinates are stored.  [default: from the file]",
    ),
    click.option("--delta", type=click.IntRange(1), help="Coordinates are integers from 0 to this value."),
    click.option("--max-k", type=CLUSTER_COUNT, help="Size the sketch for this k.  [default: from k]"),
    click.option(
        "--compact/--no-compact",
        default=None,
        help="Keep a smaller sample for each cluster.  [default: for wide vectors at large k]",
    ),
    click.option(
        "--store-ids",
        type=click.IntRange(0, MAX_ID_BYTES),
        metavar="BYTES",
        help="Store text ids of up to this length, for the results. 0 stores none.  [default: from the file]",
    ),
    click.option(
        "--seed", type=click.IntRange(0, MAX_SEED), default=0, help="The seed of the sketch's sampling."
    ),
)
