"""Captioned photos: a folder in any trainer's convention, COCO's file, or records."""

from snugbatch.dialects.photos.opening import open_photos

__all__ = ["open_photos"]
