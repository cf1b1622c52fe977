from optcompile.fitting.report import Noise  # noqa: F401  # MOVED PICKLED
