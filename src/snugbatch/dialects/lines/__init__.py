"""Labelled images of text lines: an annotation file, a folder, an LMDB, or records."""

from snugbatch.dialects.lines.opening import open_lines

__all__ = ["open_lines"]
