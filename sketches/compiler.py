"""A numba pipeline that optimizes each kernel once, together with everything that it calls.

By default numba optimizes every function and generates machine code for it, and does both again for each caller
that links it, and for each wrapper that inlines it. Here a function that a kernel calls is only translated to LLVM
IR. The kernel that Python calls links that IR, and makes it private so that LLVM keeps one copy.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numba
from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

_MANGLED_PREFIX, _WRAPPER_PREFIX = "_ZN", "_ZN7cpython"


class _Library(JITCodeLibrary):
    def _optimize_functions(self, ll_module: Any) -> None:
        # The base class also builds a pass pipeline for each declaration, which takes longer than most functions.
        ll_module.data_layout = self._codegen._data_layout
        for function in ll_module.functions:
            if function.name.startswith(_WRAPPER_PREFIX):  # it only unboxes arguments, once per call
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")
            elif not function.is_declaration:
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)


class _CalleeLibrary(_Library):
    """LLVM IR that is linked into callers. It has no machine code, and so no addresses."""

    def _optimize_final_module(self) -> None:
        """The caller's library optimizes this code."""

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Self:
        return self  # receives numba's call of `set_env`

    def set_env(self, name: str, environment: object) -> None:
        """Only object mode reads a function's environment, and kernels do not use it."""


class _KernelLibrary(_Library):
    """Machine code whose only public function is the wrapper that Python calls."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            name = function.name
            if name.startswith(_MANGLED_PREFIX) and not (
                function.is_declaration or name.startswith(_WRAPPER_PREFIX)
            ):
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class _Pipeline(Compiler):
    def compile_extra(self, func: Any) -> Any:
        state = self.state
        library_class = _CalleeLibrary if state.flags.no_cpython_wrapper else _KernelLibrary
        state.library = library_class(state.targetctx.codegen(), func.__qualname__)
        state.library.enable_object_caching()
        return super().compile_extra(func)


def compile_callee(function: Callable[..., Any], **options: Any) -> Any:
    """Return a dispatcher of `function` that only compiled code may call. `options` are those of `numba.njit`."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return numba.njit(pipeline_class=_Pipeline, **options)(function)


class KernelDispatcher(CPUDispatcher):
    """A function that Python can call, and that releases the GIL. `options` are those of `numba.njit`."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._callee_options = options
        own_options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
        super().__init__(function, targetoptions=options | own_options, pipeline_class=_Pipeline)

    @cached_property
    def _callee(self) -> Any:
        return compile_callee(self.py_func, **self._callee_options)

    @property
    def _numba_type_(self) -> Any:
        """Make compiled code call the callee instead, since this dispatcher's machine code is private."""
        return self._callee._numba_type_
