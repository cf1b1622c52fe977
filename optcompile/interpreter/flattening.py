from optcompile.interpreter.program import Flattened, Node  # noqa: F401  # MOVED
