"""How a solve goes on when no solver was named and the default has failed: by a search, or by `Epigraph`."""
