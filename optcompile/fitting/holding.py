from optcompile.fitting.crossings import Fits  # noqa: F401  # MOVED PICKLED
