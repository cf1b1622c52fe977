from optcompile.problem.conversion import (
    _on_device,  # noqa: F401  # MOVED PICKLED
    as_array,  # noqa: F401  # MOVED
    as_arrays,  # noqa: F401  # MOVED
)
