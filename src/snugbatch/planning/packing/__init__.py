"""Bins samples into the rows of `Packed`."""
