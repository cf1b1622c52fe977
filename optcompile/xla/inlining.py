from optcompile.xla.functions import reusable  # noqa: F401  # MOVED
