from optcompile.problem.trace_checks import (
    Arguments,  # noqa: F401  # MOVED PICKLED
    DisagreementError,  # noqa: F401  # MOVED
)
