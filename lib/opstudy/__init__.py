"""Is a GPU operator right, and how close to the hardware's limit does it run?"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first access, because torch takes seconds to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
