from optcompile.xla.functions import Routines  # noqa: F401  # MOVED
