"""Which part of a photo fills its shape."""

from snugbatch.inputs.resampling import Box, Size


def crop_box(size: Size, shape: Size, position: float = 0.5) -> Box:
    """The largest box of the shape's ratio, at `position` along the side that is too long: 0 is left or top."""
    width, height = size
    kept_width, kept_height = min(width, height * shape[0] / shape[1]), min(height, width * shape[1] / shape[0])
    left, top = (width - kept_width) * position, (height - kept_height) * position
    return left, top, min(left + kept_width, width), min(top + kept_height, height)
