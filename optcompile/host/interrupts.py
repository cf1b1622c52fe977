from optcompile.host.driver import deferring_interrupts, stop_deferring  # noqa: F401  # MOVED
