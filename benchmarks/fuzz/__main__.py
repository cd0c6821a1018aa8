"""Fuzz one parser with atheris: python -m benchmarks.fuzz TARGET [libFuzzer flags]

Without a target, it lists them. A run takes ten minutes under a memory cap, unless `-max_total_time=SECONDS` is given.
"""

import resource
import sys
import tempfile
from pathlib import Path

import atheris

# Of the sketch, only its parser is instrumented: numba can't compile instrumented functions, and atheris leaks
# the arrays that comparisons return.
PROJECT_ROOT = Path(__file__).parents[2]
UNINSTRUMENTED_MODULES = [
    ".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts)
    for path in PROJECT_ROOT.glob("sketches/**/*.py")
    if path.stem not in ("result_file", "serialization", "settings")
]
with atheris.instrument_imports(include=["streamproc", "sketches"], exclude=UNINSTRUMENTED_MODULES):
    from benchmarks.fuzz import records, stored

TARGETS = records.TARGETS | stored.TARGETS

if __name__ == "__main__":
    if not TARGETS.keys() & sys.argv[1:2]:
        sys.exit(f"{__doc__}\nTargets: {' '.join(TARGETS)}")
    fuzz_target, generate_seeds = TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))
    for number, seed in enumerate(generate_seeds()):
        (corpus / str(number)).write_bytes(seed)
        fuzz_target(seed)  # compiles the kernels before the time limit starts
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))  # also stops memory that is never touched
    flags = ["-max_total_time=600", "-rss_limit_mb=2048", "-timeout=30", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags, *sys.argv[2:]], atheris.instrument_func(fuzz_target))
    atheris.Fuzz()
