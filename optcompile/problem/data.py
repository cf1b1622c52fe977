from optcompile.problem.minibatches import (
    CANNOT_RESTART,  # noqa: F401  # MOVED
    Feed,  # noqa: F401  # MOVED PICKLED
    Minibatches,  # noqa: F401  # MOVED PICKLED
    Stream,  # noqa: F401  # MOVED PICKLED
    StreamReader,  # noqa: F401  # MOVED PICKLED
    block_length,  # noqa: F401  # MOVED
    read_batch,  # noqa: F401  # MOVED
)
