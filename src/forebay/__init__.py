"""Feed model training from files where they are, as they are."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported at first use, so that a helper process
# loads only what it runs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
