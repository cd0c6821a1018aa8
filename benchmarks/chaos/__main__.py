"""python -m benchmarks.chaos"""

import logging
import shutil
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.run import WORKLOADS, run_chaos


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=0, help="Decides the events and the faults, but not how they interleave.")
@click.option("--faults", default=50, type=click.IntRange(1))
@click.option(
    "--events", type=click.IntRange(1), help="The minimum number of events.  [default: 1,000 for each fault]"
)
@click.option("--mode", default="events", type=click.Choice(list(WORKLOADS)))
@click.option("--keys", "is_keyed", is_flag=True, help="Set key_by, and compare with an offline KeyedSketch.")
@click.option("--brokers", default=1, type=click.Choice([1, 3]), help="With 3, they are also killed singly.")
@click.option(
    "--only", multiple=True, type=click.Choice(list(FAULTS)), help="A kind of fault. May be repeated."
)
@click.option("--verbose", "-v", is_flag=True, help="Log each fault.")
def main(
    seed: int,
    faults: int,
    events: int | None,
    mode: str,
    is_keyed: bool,
    brokers: int,
    only: tuple[str, ...],
    verbose: bool,
) -> None:
    """Run workers under faults on brokers of their own, which need Java. A failed run keeps its logs."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("benchmarks").setLevel(logging.INFO if verbose else logging.WARNING)
    logging.getLogger("streamproc").setLevel(logging.ERROR)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)  # it reports each restart of the broker
    directory = Path(tempfile.mkdtemp(prefix="streamproc-chaos-"))
    report = run_chaos(
        WORKLOADS[mode](seed, is_keyed),
        directory,
        seed=seed,
        faults=faults,
        events=events or 1000 * faults,
        brokers=brokers,
        kinds=only,
    )
    click.echo(report)
    if report.problems:
        sys.exit(f"The logs and the broker's data are in {directory}")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
