"""Parallel text, with or without frames of features."""
