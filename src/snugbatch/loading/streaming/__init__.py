"""`Stream`: endless sources in an order of their own, planned a window at a time."""
