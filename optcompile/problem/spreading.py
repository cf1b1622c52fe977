from optcompile.problem.bounds import children_of  # noqa: F401  # MOVED
