"""Run streamproc beside its peers, and rewrite the tables of docs/benchmarks.md."""

import argparse
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks import plot, report
from benchmarks.measuring import Options
from benchmarks.parts import PARTS, measure_part

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--data", type=Path, metavar="DIRECTORY", help="real data sets: see benchmarks/README.md"
    )
    parser.add_argument(
        "--peers", type=Path, metavar="PYTHON", help="the Python that has benchmarks/peers.txt"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, printed and not written")
    parser.add_argument(
        "--page", type=Path, default=PAGE, help="the page to rewrite; the plot goes beside it"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data: {arguments.data} is not a directory")
    if arguments.peers and not arguments.peers.is_file():
        parser.error(f"--peers: {arguments.peers} is not a file; give the path of an environment's python")
    if not arguments.page.parent.is_dir():
        parser.error(f"--page: the directory {arguments.page.parent} does not exist")
    return arguments


def run_part(part: str, options: Options, page: Path) -> None:
    # A process each: no part inherits another's memory or thread settings, and a crash ends only that part.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        tables = process.submit(measure_part, part, options).result()
    if options.quick or not tables:
        return
    flags = " --data DIRECTORY" * bool(options.data) + " --peers PYTHON" * bool(options.peers)
    report.rewrite_section(page, part, tables, f"python -m benchmarks{flags} {part}")
    if part == "insertion":
        plot.draw_rates(tables[0], page.with_suffix(".png"))


def main() -> None:
    arguments = parse_arguments()
    # Not resolved: an environment's python is a link to one that lacks its packages.
    data, peers = (path and path.absolute() for path in (arguments.data, arguments.peers))
    failed = []
    for part in arguments.parts or PARTS:
        start = time.perf_counter()
        try:
            run_part(part, Options(data, peers, arguments.quick), arguments.page)
        except Exception:
            traceback.print_exc()
            failed.append(part)
        print(f"{part} took {time.perf_counter() - start:.0f} s\n", file=sys.stderr)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The errors are above; the other parts' results are kept.")


if __name__ == "__main__":
    main()
