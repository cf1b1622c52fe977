from optcompile.fitting.sparse_covariance import SparseSpread  # noqa: F401  # MOVED PICKLED
