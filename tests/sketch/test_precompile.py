import subprocess

from sketches import precompile
from sketches.jit import lean_kernel
from sketches.threads import call_with_threads


def test_only_an_empty_cache_starts_a_child(monkeypatch):
    children = []

    class RecordedProcess(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            children.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordedProcess)
    with monkeypatch.context() as patch:
        patch.setattr(precompile, "update_centers", lean_kernel(lambda: 0))  # never compiled
        call_with_threads(2, precompile.precompile_kernels)
    call_with_threads(2, precompile.precompile_kernels)
    assert [child.returncode for child in children] == [0]
