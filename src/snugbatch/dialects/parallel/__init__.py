"""Parallel text in two files or one, and the features that its pairs name."""
