"""The pieces from which the solvers are built: line search, small linear algebra, penalties."""
