"""Errors, randomness and small tools that every layer uses."""
