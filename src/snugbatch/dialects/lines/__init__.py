"""Labelled images of text lines."""
