"""Rules for the whole source tree, and the code and links in the documentation."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODE_NAMES = {"events", "table", "window"}
MODE_AWARE_PATHS = ("streamproc/config.py", "streamproc/pipeline/modes")
# The pages whose Python code needs no broker and no input files.
SELF_CONTAINED_PAGES = (
    "tutorial",
    "library",
    "keys",
    "solvers",
    "constraints",
    "table",
    "worker",
    "methods",
    "ecosystem",
    "drift",
    "how-to/maintain-a-vector-index",
    "engines",
)


def find_mode_comparisons(source):
    """Return the line numbers at which `source` compares or matches a mode with a mode's name."""
    line_numbers = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            parts = [node]
        elif isinstance(node, ast.Match):
            parts = [node.subject, *(case.pattern for case in node.cases)]
        else:
            continue
        children = [child for part in parts for child in ast.walk(part)]
        names = {getattr(child, "attr", None) or getattr(child, "id", None) for child in children}
        constants = {child.value for child in children if isinstance(child, ast.Constant)}
        if "mode" in names and constants & MODE_NAMES:
            line_numbers.append(node.lineno)
    return line_numbers


def test_mode_comparisons_are_detected():
    source = (
        'config.mode == "table"\nmode in ("events", "window")\nmatch mode:\n case "table": pass\nx == "table"'
    )
    assert sorted(find_mode_comparisons(source)) == [1, 2, 3]


def test_only_modes_and_configuration_compare_mode_names():
    paths = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("streamproc/**/*.py")]
    comparisons = [
        f"{path}:{line_number}"
        for path in paths
        if not path.startswith(MODE_AWARE_PATHS)
        for line_number in find_mode_comparisons((ROOT / path).read_text())
    ]
    assert paths and not comparisons


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in SELF_CONTAINED_PAGES)])
def test_documented_code_runs(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_resolve():
    pages = [
        page
        for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md", "benchmarks/*.md")
        for page in ROOT.glob(pattern)
    ]
    broken_links = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_heading_anchors(target)):
                broken_links.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert pages and not broken_links
