from optcompile.problem.operands import Template  # noqa: F401  # MOVED PICKLED
from optcompile.problem.unknowns import (
    FLATTEN_UP_TO,  # noqa: F401  # MOVED
    Raveling,  # noqa: F401  # MOVED PICKLED
)
