from optcompile.fitting.errors import TiedErrors  # noqa: F401  # MOVED PICKLED
