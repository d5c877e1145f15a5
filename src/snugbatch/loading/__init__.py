"""`Loader` and `Stream`: the position in a run, its saved state, and prefetching."""
