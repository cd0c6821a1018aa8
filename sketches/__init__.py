"""Linear sketches, coresets and the solvers that run on them."""

import lazy_loader

# __init__.pyi lists the exports. Each is imported on first use, so that clients can validate settings and
# points without loading numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
