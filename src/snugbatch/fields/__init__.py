"""What a sample is made of. A field takes its value from a record, checks and stores it, and reads and pads it."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__all__ = ["Array", "Audio", "Image", "Text", "Value"]

if _TYPE_CHECKING:
    from snugbatch.fields.array import Array
    from snugbatch.fields.audio import Audio
    from snugbatch.fields.image import Image
    from snugbatch.fields.text import Text
    from snugbatch.fields.value import Value
else:

    def __getattr__(name: str) -> object:
        """Each loads on first use, so that opening tokens does not wait for what images need."""
        if name not in __all__:
            raise AttributeError(f"module 'snugbatch.fields' has no attribute {name!r}")
        return getattr(_import_module(f"snugbatch.fields.{name.lower()}"), name)
