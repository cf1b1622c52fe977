from optcompile.linalg.sparse_matrix import PROBES, detect  # noqa: F401  # MOVED
