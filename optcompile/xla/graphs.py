from optcompile.xla.internals import graphs_are_sound as is_sound  # noqa: F401  # MOVED
