from functools import cache
from pathlib import Path

import pytest


@cache
def tokenizer_folder(name, *more_files):
    """The folder of a published model's tokenizer files, which are downloaded once."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(
            snapshot_download(
                name, allow_patterns=["tokenizer*", "special_tokens_map.json", "config.json", *more_files]
            )
        )
    except LocalEntryNotFoundError:
        pytest.skip(f"{name} is not in the local cache, and the hub cannot be reached")


def processor_folder(name):
    return tokenizer_folder(name, "*processor_config.json", "chat_template.*")
