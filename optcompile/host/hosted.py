from optcompile.host.host_loop import HostLoop  # noqa: F401  # MOVED
