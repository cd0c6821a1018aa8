"""Decorators that compile numba kernels and cache them on disk.

No kernel uses fastmath: an insertion and its deletion must round identically on every processor.
"""

import inspect
import logging
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from sketches.compiler import KernelDispatcher, compile_callee

CACHED_VERSION_COUNT = 3  # during a rolling upgrade, several versions may share one cache directory
_CACHE_FILE_PATTERN = re.compile(r".+_(?P<digest>[0-9a-f]{8})-\d+\.py\w+(\.\d+\.nbc|\.nbi)")
_IMPORT_PATTERN = re.compile(rb"^from (sketches[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_SOURCE_ROOT = Path(__file__).parent.parent

_config: Any = numba.config
_cached_kernels: set[Any] = set()


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on first use, cache it on disk, and release the GIL while it runs."""
    return compile_kernel(function)


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` into each kernel that calls it."""
    return function if _config.DISABLE_JIT else cast(F, KernelDispatcher(function, forceinline=True))


def lean_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, but without reference counting. `function` must not allocate arrays."""
    return compile_kernel(function, _nrt=False)


def lean_inlined[F: Callable[..., Any]](function: F) -> F:
    """Like `inlined`, for a function that only lean kernels call."""
    return cast(F, compile_callee(function, forceinline=True, _nrt=False))


def compile_kernel[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Like `kernel`, with further `options` for `numba.njit`."""
    if _config.DISABLE_JIT:
        return function
    # numba detects a change to a kernel's own file, but not to code that it inlines from other files. The
    # qualified name selects the cache file, so a digest in the name prevents stale code after an upgrade.
    function.__qualname__ += f"_{_compute_source_digest(Path(inspect.getfile(function))):08x}"
    # Options that are not set would be inherited from the first kernel that calls this one.
    dispatcher = KernelDispatcher(function, **{"_nrt": True, "fastmath": False} | options)
    _enable_disk_cache(dispatcher)
    return cast(F, dispatcher)


@cache
def _compute_source_digest(path: Path) -> int:
    """Return a checksum of the module at `path` and of every module of `sketches` that it depends on."""
    checksums: dict[Path, int] = {}
    pending = [path]
    while pending:
        if (current := pending.pop()) not in checksums:
            checksums[current], imported_paths = _scan_module(current)
            pending += imported_paths
    return zlib.crc32(repr(sorted(checksums.values())).encode())


@cache
def _scan_module(path: Path) -> tuple[int, list[Path]]:
    """Return the module's checksum and the files that its top-level `from sketches... import` lines name."""
    source = path.read_bytes()
    candidates = []
    for module, names in _IMPORT_PATTERN.findall(source):
        base = _SOURCE_ROOT.joinpath(*module.decode().split("."))
        if base.is_dir():
            candidates += [base / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        else:
            candidates.append(base.with_suffix(".py"))
    return zlib.crc32(source), [candidate for candidate in candidates if candidate.is_file()]


class _KernelCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first imports the compiler and SciPy. A compiled kernel needs only the runtime.
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def _enable_disk_cache(dispatcher: Any) -> None:
    """Cache in numba's directories, or else in a private temporary one, or else not at all."""
    _cached_kernels.add(dispatcher)
    try:
        dispatcher._cache = _KernelCache(dispatcher.py_func)
    except RuntimeError:  # neither the package directory nor the home directory is writable
        original_directory = _config.CACHE_DIR
        with suppress(OSError, RuntimeError):
            _config.CACHE_DIR = _create_private_directory()
            dispatcher._cache = _KernelCache(dispatcher.py_func)
        _config.CACHE_DIR = original_directory


def _create_private_directory() -> str:
    """Return a temporary directory that no other user can write to, since cached kernels are executable."""
    if os.name != "posix":
        raise PermissionError
    directory = Path(tempfile.gettempdir(), f"streamproc-kernels-{os.getuid()}")
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError
    return str(directory)


@cache
def _log_compilation_notice(is_cached: bool) -> None:
    # Unless the program has configured logging, a warning is a plain line on standard error.
    logging.getLogger("sketches").warning(
        "Compiling kernels for this processor, which can take a minute. %s",
        "Later runs reuse them."
        if is_cached
        else "To reuse them, set NUMBA_CACHE_DIR to a writable directory.",
    )


@cache
def _delete_old_versions(directory: str, module: str) -> None:
    """Delete the cache files of `module`, except those of its most recent digests."""
    with suppress(OSError):  # another process may be deleting the same files
        paths = sorted(Path(directory).glob(f"{module}.*.nb[ic]"), key=os.path.getmtime, reverse=True)
        digests = {
            path: match["digest"] for path in paths if (match := _CACHE_FILE_PATTERN.fullmatch(path.name))
        }
        retained = list(dict.fromkeys(digests.values()))[
            : CACHED_VERSION_COUNT - 1
        ]  # one more is being compiled
        for path, digest in digests.items():
            if digest not in retained:
                path.unlink()


class _CompilationListener(event.Listener):
    """Receives numba's event for each kernel that was not found in the disk cache."""

    def on_start(self, event: Any) -> None:
        if (dispatcher := event.data["dispatcher"]) in _cached_kernels:
            directory = dispatcher.stats.cache_path
            _log_compilation_notice(directory is not None)
            if directory is not None:
                _delete_old_versions(directory, Path(inspect.getfile(dispatcher.py_func)).stem)

    def on_end(self, event: Any) -> None:
        """Required by `event.Listener`."""


event.register("numba:compile", _CompilationListener())
