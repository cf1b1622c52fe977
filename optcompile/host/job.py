from optcompile.host.driver import Job  # noqa: F401  # MOVED
from optcompile.xla.slices import Pace  # noqa: F401  # MOVED
