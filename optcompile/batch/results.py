from optcompile.batch.devices import one_row  # noqa: F401  # MOVED
