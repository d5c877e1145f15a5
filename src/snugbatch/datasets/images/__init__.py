"""Captioned photos."""
