from optcompile.xla.cache import loops as _bindings  # noqa: F401  # MOVED
from optcompile.xla.slices import compiled_loop as bind  # noqa: F401  # MOVED
