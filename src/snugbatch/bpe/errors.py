"""The tokenizer's own errors."""

from snugbatch.core.problems import DataError


class UnsupportedTokenizerError(DataError):
    """The file is sound, but uses a feature that this encoder cannot run exactly."""
