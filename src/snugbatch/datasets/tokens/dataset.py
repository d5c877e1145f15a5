"""Token sequences: text, ids, and dialogues."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.problems import count, warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.stored import StoredDataset
from snugbatch.datasets.tokens import collation, export
from snugbatch.datasets.tokens.columns import TokenColumns
from snugbatch.fields.marks import unmarked
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import AspectBuckets, Strategy
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.fields.tokenizing.encoders import Encoder
    from snugbatch.inputs.parts import Document


class Tokens(StoredDataset):
    """A store of token sequences. Its batches can go straight into a model of transformers: `model(**batch)`.

    `pad_id` defaults to the tokenizer's pad id, else its EOS, else 0. `extras` adds keys to each batch: "indices",
    "segment_ids", or a 4-D "attention_mask". `layout="internlm"` gives that trainer's keys instead.
    """

    kind = "tokens"
    export_formats = ("jsonl", "internlm")

    def __init__(
        self,
        path: StrPath | Store,
        *,
        pad_id: int | None = None,
        extras: str | Iterable[str] = (),
        layout: str | None = None,
    ) -> None:
        super().__init__(path)
        self._info = self._store.manifest.info
        self.pad_id: int = self._info["pad_id"] if pad_id is None else whole_number("pad_id", pad_id, minimum=0)
        asked = [extras] if isinstance(extras, str) else extras or ()
        self.extras = tuple(sorted({one_of("each of extras", extra, collation.EXTRAS) for extra in asked}))
        self.layout = one_of("layout", layout, (None, "internlm"))
        self._columns = TokenColumns(self._store)

    @classmethod
    def build(
        cls,
        inputs: Any,
        out: StrPath,
        *,
        tokenizer: Any = None,
        field: str | None = None,
        group: int = 1,
        eos: int | str | bool | None = None,
        dtype: Any = None,
        document: "Document" = "line",
        chat_template: str | os.PathLike[str] | bool | None = None,
        allow_special: bool = False,
        add_special_tokens: bool = True,
        encoding: str | None = None,
        shard_bytes: int = 16 << 20,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store into the folder `out`, and open it.

        `inputs` is files, folders, or an iterable of records. A record is text, token ids (a negative one carries no
        loss), `input_ids` with `labels`, `prompt` with `completion`, or `messages`.

        Args:
            tokenizer: `"bytes"`, a `Tokenizer`, a path, or a Hugging Face tokenizer or model name.
            field: the field to read, if it is none of the usual ones.
            group: join this many records into each sample, within one file.
            eos: a token to add after each record: `True` for the tokenizer's EOS, or an id, or a token's text.
            dtype: how ids are stored; by default in the narrowest type that holds them.
            document: what one record of a plain text file is: a "line", a "paragraph" or the "file".
            chat_template: Jinja text, or a file of it, in place of the tokenizer's; `False` for none.
            allow_special: let special tokens in the text become those tokens.
            add_special_tokens: keep what a Hugging Face tokenizer puts around any text, such as Llama's BOS.
            encoding: of text that is neither UTF-8 nor UTF-16.
            shard_bytes: about how much input goes into one shard.
        """
        # Opening a store, as each rank does, should not wait for all that building needs.
        from snugbatch.building.build import Build
        from snugbatch.datasets.tokens.build import build_tokens
        from snugbatch.datasets.tokens.internlm import meta_of
        from snugbatch.datasets.tokens.rules import resolve_rules
        from snugbatch.inputs.parts import open_sources

        rules = resolve_rules(
            tokenizer=tokenizer,
            field=field,
            group=group,
            eos=eos,
            dtype=dtype,
            allow_special=allow_special,
            add_special_tokens=add_special_tokens,
            chat_template=chat_template,
        )
        part_bytes = whole_number("shard_bytes", shard_bytes)
        sources = open_sources(
            inputs, document=document, group=group, encoding=encoding, part_bytes=part_bytes, skip=out, field=field
        )
        metas = {source.file.name: meta for source in sources if (meta := meta_of(source.file))}
        options = {**rules.options(), "document": document, "encoding": encoding, "shard_bytes": part_bytes}
        files = [*(source.file for source in sources), *metas.values()]
        build = Build(out, cls.kind, options, files, skip_bad=skip_bad, overwrite=overwrite, jobs=jobs, engine=engine)
        with build:
            if not build.up_to_date:
                build_tokens(build, sources, metas, rules)
        return cls._from_build(build)

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """Each sample's length in tokens."""
        return self._selected(self._columns.lengths)

    @property
    def tokenizer(self) -> Any:
        """The store's `Tokenizer`; that of the tokenizers library if it ran the build; or else `None`."""
        return self._encoder and self._encoder.tokenizer

    def decode(self, ids: ArrayLike) -> str:
        """Ids as text, by whatever tokenizer the store was built with. Negative labels are passed over."""
        if self._encoder is None:
            raise ValueError(f"{self.path} was built without a tokenizer, so its ids cannot be decoded")
        values = np.asarray(ids, np.int64).reshape(-1)
        return self._encoder.decode(values[values >= 0])

    @property
    def max_id(self) -> int:
        """The highest id in the store."""
        return int(self._info["max_id"])

    def first_sample_with_id_from(self, limit: int) -> int | None:
        """The first sample that a model with `limit` ids could not embed."""
        if self.max_id < limit:
            return None
        found = np.flatnonzero(self._selected(self._columns.highest_ids(limit)) >= limit)
        return int(found[0]) if len(found) else None

    def summary(self) -> dict[str, Any]:
        tokens = int(self.sizes().sum(dtype=np.int64))
        return {**super().summary(), "tokens": tokens, "max_id": self.max_id, "eos_id": self._info["eos_id"]}

    @cached_property
    def _encoder(self) -> "Encoder | None":
        from snugbatch.fields.tokenizing.encoders import stored_encoder

        stored = self._store.asset("tokenizer")
        return stored and stored_encoder(stored["runner"], stored["definition"])

    def _sample(self, row: int) -> dict[str, Array]:
        values = self._columns.whole(np.array([row])).values
        return {"tokens": unmarked(values), "loss_mask": values >= 0} if self._info["masked"] else {"tokens": values}

    def _gather(self, batch: BatchPlan) -> Ragged:
        rows, starts, lengths = self._pieces(batch)
        read = lengths
        if self.layout == "internlm":  # Its labels look one token ahead, even into the next pack.
            read = lengths + ((starts + lengths < batch.sizes.reshape(-1)) & ~batch.truncated)
        pieces = self._columns.read(rows, starts, read)
        if self._info["eos_id"] is not None and batch.truncated.any():
            self._keep_closing_eos(pieces, rows, np.flatnonzero(batch.truncated & (lengths > 0)))
        return pieces

    def _keep_closing_eos(self, pieces: Ragged, rows: Array, cut: Array) -> None:
        """It takes the last token's place and its loss flag: a model must not learn to stop inside a prompt."""
        eos = self._info["eos_id"]
        last_tokens = self._columns.read(rows[cut], self._columns.lengths[rows[cut]] - 1, np.ones_like(cut)).values
        places = pieces.offsets[cut[unmarked(last_tokens) == eos] + 1] - 1
        pieces.values[places] = np.where(pieces.values[places] < 0, ~eos, eos)

    def _collate_from(self, source: BaseDataset, batch: BatchPlan) -> Batch:
        pieces = source._per_entry(Tokens._gather, batch)
        if self.layout == "internlm":
            return self._assemble(batch, pieces)
        rows = collation.lay_out(batch, _as_ragged(pieces), self.pad_id)
        update = batch.whole_update()
        targets = rows.targets if update is batch else int(np.sum(source._per_entry(Tokens._targets, update)))
        return collation.for_transformers(batch, rows, targets, self.extras)

    def _assemble(self, batch: BatchPlan, samples: Any) -> Batch:
        """InternLM's layout. The default one also needs the targets of other batches, so `_collate_from` makes it."""
        rows = collation.lay_out(batch, _as_ragged(samples), self.pad_id, shifted=True)
        return collation.for_internlm(batch, rows, self.extras)

    def _targets(self, batch: BatchPlan) -> Array:
        return self._columns.targets(*self._pieces(batch)) * ~batch.filler

    def _pieces(self, batch: BatchPlan) -> tuple[Array, Array, Array]:
        starts = np.zeros(len(batch), np.int64) if batch.starts is None else batch.starts
        return self._rows(batch.indices), starts, batch.lengths.ravel()

    def _likeness(self) -> dict[str, object]:
        return {"tokenizer": self._info["tokenizer"], "layout": self.layout, "extras": self.extras}

    def _check_strategy(self, strategy: Strategy) -> None:
        if isinstance(strategy, AspectBuckets):
            raise ValueError("AspectBuckets is for images; tokens need Packed (--pack) or Padded (--budget)")

    def _check_plan(self, plan: Plan, source: BaseDataset | None = None) -> None:
        source = self if source is None else source
        if len(emptied := without_target(source, plan)):
            file, line = source.place(int(emptied[0]))
            warn(
                f"truncation leaves {count(len(emptied), 'sample')} with no target, the first at {file}:{line} (sample"
                f" {emptied[0]}); raise the length limit, or leave such samples out with overlong='skip'"
            )

    def _plan_figures(self, plan: Plan, source: BaseDataset | None = None) -> dict[str, int]:
        return {"no_target": len(without_target(self if source is None else source, plan))}

    def _place(self, row: int) -> tuple[str, int | None]:
        name, line = self._columns.place(row)
        return self._input_path(name), line

    def _describe(self, row: int) -> dict[str, Any]:
        values = self._columns.whole(np.array([row])).values
        ids, trained = unmarked(values), values >= 0
        described: dict[str, Any] = {"length": len(ids), "targets": int(trained[1:].sum()), "tokens": ids.tolist()}
        if self._encoder is not None:
            described["text"] = self.decode(ids)
        elif trained.all():
            return described
        edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
        spell = self.decode if self._encoder else lambda run: " ".join(map(str, run.tolist())) + " "
        runs = [(spell(ids[start:end]), bool(trained[start])) for start, end in pairwise(edges) if end > start]
        return {**described, "spans": runs}

    def _export(self, out: Path, format: str, *, overwrite: bool) -> None:
        write = export.export_internlm if format == "internlm" else export.export_jsonl
        write(self._columns, self._rows(np.arange(len(self))), out, overwrite=overwrite)


def without_target(data: BaseDataset, plan: Plan) -> Array:
    """The samples of `Tokens`, or of a mix of them, that the plan truncates to nothing that is trained on."""
    cut = plan.truncated
    flags = np.zeros(len(cut), bool)
    heads = BatchPlan(
        indices=cut,
        copies=np.zeros_like(cut),
        filler=flags,
        truncated=~flags,
        shape=(),
        lengths=plan.truncated_lengths,
        sizes=plan.sizes[cut],
        strategy=plan.strategy,
    )
    return cut[np.asarray(data._per_entry(Tokens._targets, heads), np.int64) == 0] if len(cut) else cut


def _as_ragged(pieces: Ragged | list[Array]) -> Ragged:
    return pieces if isinstance(pieces, Ragged) else Ragged.from_rows(pieces, np.int64)
