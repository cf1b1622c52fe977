from optcompile.scipy.minimize_result import InverseHessian  # noqa: F401  # MOVED PICKLED
