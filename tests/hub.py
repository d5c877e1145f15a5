from functools import cache
from pathlib import Path

import pytest


@cache
def tokenizer_folder(name):
    """The folder of a published model's tokenizer files, which are downloaded once."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["tokenizer*", "special_tokens_map.json", "config.json"]))
    except Exception as error:  # noqa: BLE001 - Offline, each HTTP client has an error of its own.
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
