from optcompile.problem.unknowns import (
    Names,  # noqa: F401  # MOVED
    element_names,  # noqa: F401  # MOVED
    element_order,  # noqa: F401  # MOVED
    element_ranges,  # noqa: F401  # MOVED
)
