"""`Tokens` on another tool's files, which have no manifest to say what is in them."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from snugbatch.core.types import StrPath
from snugbatch.datasets.stored import StoredDataset
from snugbatch.datasets.tokens import Tokens
from snugbatch.dialects.bare_ids import BareDocuments
from snugbatch.dialects.megatron import MegatronDocuments
from snugbatch.storage.in_place import Documents, InPlaceStore
from snugbatch.tokenizing.tokenization import Tokenization


class TokensInPlace(Tokens):
    _store: InPlaceStore

    @classmethod
    def megatron(cls, path: StrPath, tokenizer: Any, options: dict[str, Any]) -> Self:
        return cls._of(MegatronDocuments(path), Tokenization.resolve(tokenizer, None), options)

    @classmethod
    def bare(
        cls, path: StrPath, dtype: Any, eos: object, index: StrPath | None, tokenizer: Any, options: dict[str, Any]
    ) -> Self:
        tokenization = Tokenization.resolve(tokenizer, eos)
        if tokenization.eos is None:
            raise ValueError("eos must be the id that ends each document, such as 50256 for GPT-2")
        return cls._of(BareDocuments(path, dtype, tokenization.eos, index), tokenization, options)

    @classmethod
    def _of(cls, documents: Documents, tokenization: Tokenization, options: dict[str, Any]) -> Self:
        encoder = tokenization.encoder
        ids = {"eos_id": tokenization.eos_id, "pad_id": tokenization.pad_id, "max_id": documents.max_id}
        info = {**ids, "masked": False, "tokenizer": encoder and encoder.digest}
        return cls(InPlaceStore(documents, info, {"tokenizer": encoder and encoder.stored}), **options)

    @property
    def max_id(self) -> int:
        """The highest id. For Megatron's files, finding it means reading them whole."""
        return self._scanned_max_id if self._ids.info["max_id"] is None else super().max_id

    def summary(self) -> dict[str, Any]:
        ids = self._store.documents.ids
        tokens = len(ids) if self._selection is None else int(self.sizes().sum(dtype=np.int64))
        known = {name: self._ids.info[name] for name in ("max_id", "eos_id")}
        return {**StoredDataset.summary(self), "bytes": ids.nbytes, "dtype": ids.dtype.name, "tokens": tokens, **known}

    @cached_property
    def _scanned_max_id(self) -> int:
        ids = self._store.documents.ids
        return int(ids.view(f"u{ids.itemsize}").max(initial=0))

    def _refuse_upload(self) -> None:
        raise ValueError(f"{self.path} is read in place, and only a store can be uploaded; build one from its samples")
