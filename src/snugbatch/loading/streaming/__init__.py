"""`Stream`: a weighted mixture of endless sources, planned a window of updates at a time."""
