from unittest.mock import Mock

from sketches.clustering import warm_start
from streamproc import worker
from streamproc.config import make_config


def test_worker_loads_the_kernel_of_a_refit_before_it_is_ready(monkeypatch):
    kernel = Mock(wraps=warm_start._shorten_disruptive_moves)
    monkeypatch.setattr(warm_start, "_shorten_disruptive_moves", kernel)
    worker._load_kernels(make_config({"name": "t", "points": {"dim": 2}}))
    assert kernel.called
