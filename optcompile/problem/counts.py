from optcompile.problem.losses import _signed_root  # noqa: F401  # MOVED
