from optcompile.fitting.covariance import Measured, Spread  # noqa: F401  # MOVED PICKLED
