"""Cutting text into words: a pattern becomes a table, which one kernel walks."""
