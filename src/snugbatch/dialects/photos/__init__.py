"""Folders of photos, with their captions and repeats."""
