"""Names for the types that every layer passes around."""

import os
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Batch: TypeAlias = dict[str, Any]
StrPath: TypeAlias = str | os.PathLike[str]
#: What one record of a plain text file is.
Document: TypeAlias = Literal["line", "paragraph", "file"]
