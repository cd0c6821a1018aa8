"""Every name in docs/api.md exists, with the listed parameters and defaults, and has a docstring."""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import sketches
from sketches.adapters.sklearn import SketchClustering
from sketches.coresets import svd
from streamproc.client import Client
from streamproc.config import make_config

PAGE = (Path(__file__).parent.parent / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module")
def instances():
    """An instance of each class that has attributes which only its instances show."""
    X = np.random.default_rng(0).normal(size=(20, 2))
    coreset = sketches.Coreset(X)
    with (
        sketches.SketchTable(2) as table,
        Client(make_config({"name": "api", "points": {"dim": 2}})) as client,
    ):
        examples = [
            sketches.Sketch(2),
            sketches.Sketch(2, method="telescoping").signed_coreset(),
            sketches.KeyedSketch(2),
            sketches.Bico(2),
            table,
            client,
            coreset,
            coreset.cluster(2),
            svd.reduce(coreset, 1),
            SketchClustering(2).fit(X),
        ]
        yield {type(example): example for example in examples}


def list_entries(module):
    """Return each name in a table's first column, with its parenthesised parameters or an empty string."""
    cells = re.findall(r"^\| (`.*?) \|", SECTIONS[module], re.MULTILINE)
    return re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells))


def assert_parameters_match(function, text):
    actual = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}
    listed = inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters
    for index, (name, each) in enumerate(listed.items()):
        assert name in actual, f"{function.__qualname__} has no parameter {name}"
        assert (each.kind, each.default) == (actual[name].kind, actual[name].default), (function, name)
        assert each.kind != each.POSITIONAL_OR_KEYWORD or list(actual)[index] == name, (function, name)
    required = {
        name for name, each in actual.items() if each.default is each.empty and each.kind != each.VAR_KEYWORD
    }
    assert required <= listed.keys(), function


@pytest.mark.parametrize("module", SECTIONS)
def test_listed_names_exist(module, instances):
    assert list_entries(module)
    owner = None
    for name, parameters in list_entries(module):
        if name.startswith("."):
            attribute = getattr(instances.get(owner, owner), name[1:])
        else:
            attribute = owner = getattr(import_module(module), name)
        if parameters:
            assert_parameters_match(attribute, parameters)
            assert inspect.getdoc(attribute), f"{module}: {name} has no docstring"


def test_every_exported_name_is_listed():
    assert {name for name, _ in list_entries("sketches") if not name.startswith(".")} == set(sketches.__all__)
    assert set(sketches.__all__) <= set(dir(sketches))


def test_importing_the_package_loads_no_numerical_library():
    program = "import sys, sketches; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "numba", "scipy", "sklearn", "river"} & set(loaded)
