"""`streamproc demo`: runs a simulated city through the embedded processor."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import click
import pyarrow as pa

from streamproc.cli import options
from streamproc.cli.display import (
    build_cluster_table,
    create_console,
    format_number,
    format_summary,
    print_clustering,
)
from streamproc.config import Config, make_config
from streamproc.config_tables import DEFAULT_PORT, MAX_SEED
from streamproc.monitoring.monitor import Monitor
from streamproc.protocol import Clustering
from streamproc.simulation import CLUSTER_COUNT, REMOTE_RIDER_COUNT, City, Comparison
from streamproc.web import api
from streamproc.web.backends import MemoryBackend
from streamproc.web.server import serve_http


@dataclass(frozen=True)
class DemoFlags:
    points: int
    seed: int
    live: bool
    port: int
    as_json: bool


@click.command()
@click.option(
    "--points", type=click.IntRange(10_000, 5_000_000), default=300_000, help="The initial number of riders."
)
@click.option(
    "--seed", type=click.IntRange(0, MAX_SEED), default=0, help="The seed of the city and the sketch."
)
@click.option("--live", is_flag=True, help="Keep the riders moving on the live page until Ctrl-C.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    help="The live page's port; 0 picks a free one.",
)
@options.json_option
def demo(**cli_options: object) -> None:
    """Watch clusters follow riders that come and go. Needs no broker, and ends by itself."""
    flags = options.build_dataclass(DemoFlags, cli_options)
    config = make_config(
        {
            "name": "demo",
            "points": {"dim": 2, "seed": flags.seed},
            "clustering": {"k": CLUSTER_COUNT},
            "web": {"port": flags.port},
        }
    )
    monitor = Monitor()
    monitor.record_heartbeat()
    monitor.record_assignment(0, {})
    backend = MemoryBackend(config, monitor)
    with serve_http(config.web, api.create_page_routes(config, monitor, backend, lambda: None)) as address:
        click.echo(
            f"Live page: {address} ({'Ctrl-C stops it' if flags.live else '--live keeps it up'})", err=True
        )
        from sketches.precompile import precompile_kernels  # loads numba

        precompile_kernels()
        (_run_live_traffic if flags.live else _run_scenario)(config, monitor, backend, flags)


def _run_live_traffic(config: Config, monitor: Monitor, backend: MemoryBackend, flags: DemoFlags) -> None:
    from streamproc.embedded import Ask, run_embedded  # loads the kernels

    def generate_input() -> Iterator[pa.Table | Ask]:
        for tables in City(flags.seed).generate_traffic(flags.points):
            deadline = time.monotonic() + 1
            yield from tables
            yield Ask()
            time.sleep(max(0, deadline - time.monotonic()))

    def on_clustering(clustering: Clustering) -> None:
        backend.record_clustering(clustering)
        if flags.as_json:
            print_clustering(clustering, as_json=True)

    with suppress(KeyboardInterrupt):
        run_embedded(config, generate_input(), on_clustering=on_clustering, monitor=monitor)


def _run_scenario(config: Config, monitor: Monitor, backend: MemoryBackend, flags: DemoFlags) -> None:
    from streamproc.embedded import Ask, run_embedded  # loads the kernels

    console, city = create_console(stderr=flags.as_json), City(flags.seed)

    def generate_input() -> Iterator[pa.Table | Ask]:
        for number, step in enumerate(city.generate_scenario(flags.points), 1):
            console.print(f"\n{number}. {step.title}", style="bold", soft_wrap=True)
            start = time.perf_counter()
            yield from step.tables
            yield Ask()
            elapsed_seconds, clustering = time.perf_counter() - start, backend.clusterings[-1]
            if flags.as_json:
                print_clustering(clustering, as_json=True)
            else:
                console.print(format_summary(clustering), soft_wrap=True)
                console.print(build_cluster_table(clustering))
            if step.is_compared:
                comparison = city.compare_with_recomputation(clustering)
                console.print(
                    _format_comparison(comparison, len(city.points), elapsed_seconds), soft_wrap=True
                )

    run_embedded(config, generate_input(), on_clustering=backend.record_clustering, monitor=monitor)
    console.print(
        "\nWatch it in a browser: streamproc demo --live\nTry your own data: streamproc cluster FILE --k 8"
    )


def _format_comparison(comparison: Comparison, rider_count: int, sketch_seconds: float) -> str:
    sketch_cost, full_cost, full_seconds, miss_probability = comparison
    return (
        f"\nA uniform sample as large as the coreset would miss all {REMOTE_RIDER_COUNT} "
        f"in {miss_probability:.0%} of runs.\n"
        f"True cost over all {rider_count:,} live riders, and the time taken:\n"
        f"  from the sketch      {format_number(sketch_cost):>12}  {sketch_seconds:7.3f} s  "
        f"({sketch_cost / full_cost - 1:+.2%})\n"
        f"  full recomputation   {format_number(full_cost):>12}  {full_seconds:7.3f} s"
    )
