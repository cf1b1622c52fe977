from optcompile.linalg.triangular import singular_pairs  # noqa: F401  # MOVED
