from optcompile.xla.executable import Packing  # noqa: F401  # MOVED
