from optcompile.problem.conversion import (
    Axes,  # noqa: F401  # MOVED
    Axis,  # noqa: F401  # MOVED PICKLED
    axes_in,  # noqa: F401  # MOVED
    axes_of,  # noqa: F401  # MOVED
    check_labels,  # noqa: F401  # MOVED
    read_aligned,  # noqa: F401  # MOVED
)
