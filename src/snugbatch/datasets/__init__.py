"""What a dataset is, the ways to combine them, and one package for each kind of data."""
