"""Triton kernels to call from your own code. docs/kernels.md describes them."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first access, because Triton is optional.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
