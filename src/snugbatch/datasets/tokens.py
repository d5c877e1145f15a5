"""Token sequences: text, ids, and dialogues."""

import datetime
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.building.options import BuildOptions, takes_build_options
from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.exporting import json_lists
from snugbatch.core.findings import UNKNOWN
from snugbatch.core.problems import DataError, quote
from snugbatch.core.ragged import length_mask, padded
from snugbatch.core.types import Array, Batch, Document, StrPath
from snugbatch.datasets.base import BaseDataset, Cost, truncation_cost
from snugbatch.datasets.stored import StoredDataset
from snugbatch.fields import rows
from snugbatch.fields.classes import classes_in, lent_classes, unknown_class
from snugbatch.fields.ids import IdsReader, first_with_id_from
from snugbatch.fields.masking import Masking
from snugbatch.fields.prefixes import lack_of_prefixes, read_prefixes
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.registry import chosen_fields
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.sequences import Sequences
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store
from snugbatch.tokenizing.marks import IGNORED, unmarked

if TYPE_CHECKING:
    from snugbatch.fields.illustrated_reader import ImageIdsReader
    from snugbatch.inputs.blocks import Block


class Tokens(StoredDataset):
    """A store of token sequences. Its batches can go straight into a model of transformers: `model(**batch)`.

    `pad_id` defaults to the tokenizer's pad id, else its EOS, else 0. `extras` adds keys to each batch: "indices",
    "segment_ids", "seq_idx" (int32: each token's segment in its row, from 0, for convolutions and linear attention),
    "source_ids" (each token's part of a `Mix`), a 4-D "attention_mask", or a kept field. `labels` names a kept field to
    be the batch's labels, for a classifier. `layout="internlm"` gives that trainer's keys instead. `root` is where the
    paths of its images start, if that folder has moved.

    `masking` is the share of tokens to hide from a masked language model, behind `mask_id` (by default the
    tokenizer's). With `fixed_shapes`, batches of one shape differ in nothing that `torch.compile` would compile for.
    """

    kind = "tokens"
    export_formats = ("jsonl", "internlm", "megatron")
    _sized = ("tokens",)

    def __init__(
        self,
        path: StrPath | Store,
        *,
        pad_id: int | None = None,
        extras: str | Iterable[str] = (),
        layout: str | None = None,
        labels: str | None = None,
        root: StrPath | None = None,
        masking: float | None = None,
        mask_id: int | None = None,
        fixed_shapes: bool = False,
        **fetching: Unpack[RemoteOptions],
    ) -> None:
        super().__init__(path, root, **fetching)
        self._open_fields({"tokens": {"pad_id": pad_id}})
        self.pad_id: int = self._ids.pad_id
        asked = [extras] if isinstance(extras, str) else extras or ()
        known = [*rows.EXTRAS, *(name for name in self._kept if name != "labels")]
        self.extras = tuple(sorted({one_of("each of extras", extra, known) for extra in asked}))
        self.layout = one_of("layout", layout, (None, "internlm"))
        if self._has_images and (layout or masking is not None or fixed_shapes):
            raise ValueError("layout, masking and fixed_shapes are for text alone, not for images; leave them out")
        self._prompts = bool(self._store.manifest.options.get("prompts"))
        self._has_tags = "tags" in self._store.manifest.options
        if (self._prompts or self._has_tags) and (
            layout or labels or masking is not None or "attention_mask" in self.extras
        ):
            raise ValueError(
                "tags and prompts have batches of their own; drop layout, labels, masking and attention_mask"
            )
        #: The names of labels or tags that are strings, in the order of their numbers; or else `None`.
        self.classes = classes_in(self._store, labels or "tokens")
        self._labels = None if labels is None else self._checked_labels(labels)
        if masking is not None and (labels or layout or "attention_mask" in self.extras):
            raise ValueError("masking makes its own labels and looks both ways; drop labels, layout and attention_mask")
        self._masking = None if masking is None else Masking.checked(masking, mask_id, self._ids, self.max_id)
        self._fixed_shapes = bool(fixed_shapes)

    @classmethod
    @takes_build_options
    def build(
        cls,
        inputs: Any,
        out: StrPath,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        quick: bool = False,
        field: str | Sequence[str] | None = None,
        tags: str | None = None,
        prompts: bool = False,
        group: int = 1,
        eos: int | str | bool | None = None,
        dtype: Any = None,
        document: Document = "line",
        chat_template: str | os.PathLike[str] | bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        date: str | datetime.date | None = None,
        allow_special: bool = False,
        add_special_tokens: bool = True,
        **options: Any,
    ) -> Self:
        """Store text, token ids or dialogues in the folder `out`.

        A record is text, token ids (a negative one carries no loss), `input_ids` with `labels`, `prompt` with
        `completion`, or an OpenAI, ShareGPT or Alpaca dialogue.

        Args:
            inputs: files, folders, or an iterable of records.
            tokenizer: `"bytes"`, a `Tokenizer`, a path, or a Hugging Face tokenizer or model name.
            processor: in its place, for dialogues with images: a Hugging Face processor, or a model's folder or name.
            quick: read only the images' headers, so that a damaged one is not found until it is loaded.
            field: the field to read, if it is none of the usual ones; or two, for a pair of texts.
            tags: the field with a tag for each word, where `field` (by default "tokens") is a list of words.
            prompts: store what the model is given for `generate`, and keep a final answer as the "reference".
            group: join this many records into each sample, within one file.
            eos: a token to add after each record: `True` for the tokenizer's EOS, an id, a token's text, or `False`
                for none. By default text gets the EOS, if the tokenizer names one and adds no ending itself.
            dtype: how ids are stored; by default in the narrowest type that holds them.
            document: what one record of a plain text file is: a "line", a "paragraph" or the "file".
            chat_template: Jinja text, or a file of it, in place of the tokenizer's; `False` for none.
            template_options: variables for the chat template, such as `{"enable_thinking": False}`.
            date: the day for a chat template that prints it; by default "2025-01-01".
            allow_special: let special tokens in the text become those tokens.
            add_special_tokens: keep what a Hugging Face tokenizer puts around any text, such as Llama's BOS.
        """
        from snugbatch.chat.dialogues import Dialogues, as_prompt
        from snugbatch.chat.reasoning import with_all_reasoning
        from snugbatch.dialects import bare_ids, internlm
        from snugbatch.dialects.encoders import read_together
        from snugbatch.dialects.prompts import REFERENCE, PromptDialect
        from snugbatch.dialects.token_records import TABLE_KEYS
        from snugbatch.dialects.tokens import TokenDialect, checked_field
        from snugbatch.fields.chat_text import ChatText
        from snugbatch.fields.sentence_pair import SentencePair
        from snugbatch.fields.string import String
        from snugbatch.fields.tagged_words import TaggedWords
        from snugbatch.inputs.opening import find_inputs
        from snugbatch.tokenizing.tokenization import Tokenization

        bare_ids.refuse_as_inputs(inputs)
        shared, group, has_images = BuildOptions(**options), whole_number("group", group), processor is not None
        together = _keys_together(field, tags)
        single = None if together else checked_field(cast(str | None, field))
        if together and (prompts or has_images):
            raise ValueError("prompts and processor are for dialogues; with two fields or tags, leave them out")
        if group > 1 and (together or prompts or has_images):
            raise ValueError("group cannot join pairs of texts, tags, prompts or dialogues with images; leave it out")
        kept = chosen_fields("keep", shared.keep, taken=["tokens", "loss_mask", "input_ids", *rows.EXTRAS])
        if kept and group > 1:
            raise ValueError("group joins several records into one sample, so it cannot keep their fields; drop one")
        classes = lent_classes(shared.like, kept)
        resolve = partial(
            Tokenization.resolve,
            eos=False if prompts else eos,
            add_special_tokens=add_special_tokens,
            allow_special=allow_special,
            closes=not together,
        )
        chat: dict[str, Any] = {"chat_template": chat_template, "template_options": template_options, "date": date}
        chat["samples"] = as_prompt if prompts else with_all_reasoning
        if has_images:
            from snugbatch.fields.illustrated import IllustratedText
            from snugbatch.vision.dialogues import ImageDialogues

            if tokenizer is not None:
                raise ValueError("processor brings its own tokenizer; leave out tokenizer")
            dialogues: Dialogues = ImageDialogues(processor, resolve, quick=bool(quick), **chat)
            text: ChatText = IllustratedText(dialogues, dtype=dtype)
        elif quick:
            raise ValueError("quick is for dialogues with images; pass processor= (--processor), or leave it out")
        elif tags is not None:
            known = shared.like and classes_in(shared.like, "tokens")
            text = TaggedWords(dialogues := Dialogues(resolve(tokenizer), **chat), dtype=dtype, classes=known)
        else:
            form = SentencePair if together else ChatText
            text = form(dialogues := Dialogues(resolve(tokenizer), **chat), dtype=dtype)
        reading = PromptDialect if prompts else TokenDialect
        dialect = reading(single, dialogues.tokenization.encoder, dialogues.has_template, has_images)

        keys, media = together or ([single] if single else TABLE_KEYS), has_images or bool(kept)
        found = find_inputs(inputs, shared.reading(out, document=document, group=group, keys=keys, media=media))
        own = {"tags": tags, "prompts": bool(prompts), "classes": classes}
        return cls._build(
            out,
            shared,
            inputs=found,
            dialect=partial(read_together, together) if together else dialect,
            fields={"tokens": text},
            kept=kept | {REFERENCE: String()} if prompts else kept,
            options={"document": document, "group": group, "field": field if together else single}
            | {name: value for name, value in own.items() if value},
            check=partial(_check, classes, group == 1 and not prompts),
            warnings=internlm.wrong_metas(file.location for file in found.files if file.location),
        )

    @staticmethod
    def from_megatron(path: StrPath, *, tokenizer: Any = None, **options: Any) -> "Tokens":
        """Megatron's `PATH.bin` and `PATH.idx`, read in place. A sample is a document.

        `tokenizer` is the one that made the ids, for `decode` and the pad id. `options` are those of `Tokens`.
        """
        from snugbatch.datasets.token_files import TokensInPlace

        return TokensInPlace.megatron(path, tokenizer, options)

    @staticmethod
    def from_bin(
        path: StrPath,
        *,
        dtype: Any,
        eos: int | str,
        index: StrPath | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> "Tokens":
        """A file of bare ids, as nanoGPT and OLMo keep them, read in place. A sample is a document, up to its `eos`.

        The documents are found once, and their offsets are saved at `index`, by default `PATH.offsets`.
        """
        from snugbatch.datasets.token_files import TokensInPlace

        return TokensInPlace.bare(path, dtype, eos, index, tokenizer, options)

    @property
    def tokenizer(self) -> Any:
        """The store's `Tokenizer`; that of the tokenizers library if it ran the build; or else `None`."""
        return self._ids.encoder and self._ids.encoder.tokenizer

    def decode(self, ids: ArrayLike) -> str:
        """Ids as text, by whatever tokenizer the store was built with. Negative labels are passed over."""
        if self._ids.encoder is None:
            raise ValueError(f"{self.path} was built without a tokenizer, so its ids cannot be decoded")
        values = np.asarray(ids, np.int64).reshape(-1)
        return self._ids.encoder.decode(values[values >= 0])

    @property
    def max_id(self) -> int:
        """The highest id in the store."""
        return int(self._ids.info["max_id"])

    def first_sample_with_id_from(self, limit: int) -> int | None:
        """The first sample that a model with `limit` ids could not embed."""
        return None if self.max_id < limit else first_with_id_from(self._ids, limit)

    def export(self, out: StrPath, *, format: str = "jsonl", overwrite: bool = False) -> None:
        """Write these samples in another tool's format. Each file appears whole or not at all."""
        if self._has_images:
            raise ValueError("dialogues with images cannot be exported, since no format would keep their images")
        if self._form != "Text":
            raise ValueError("tags, prompts and pairs of texts cannot be exported, since no format would keep them")
        super().export(out, format=format, overwrite=overwrite)

    def summary(self) -> dict[str, Any]:
        tokens = int(self.sizes().sum(dtype=np.int64))
        own = {key: self._ids.info[key] for key in ("max_id", "eos_id")}
        if unknown := self._noted(UNKNOWN, "tokens"):
            own["unknown_tokens"] = unknown
        return {**super().summary(), "tokens": tokens, **self._ids.summary(), **own}

    @property
    def _ids(self) -> IdsReader:
        ids: IdsReader = self._fields["tokens"]
        return ids

    @property
    def _has_images(self) -> bool:
        return "processor" in self._store.fields[0].options

    @property
    def _form(self) -> str:
        """What the parts of a mix must agree on. Text may be mixed with dialogues that have images."""
        own = self._store.fields[0].type.rpartition(".")[2] if self._store.fields else "Text"
        return "prompts" if self._prompts else own.removeprefix("Illustrated")

    @cached_property
    def _class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes or ())}

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        return {name: reader for name, reader in self._fields.items() if name in ("tokens", *self.extras, self._labels)}

    def _checked_labels(self, name: str) -> str:
        if name not in self._kept or self.layout is not None:
            fix = "leave layout out" if name in self._kept else f"build the store with keep=[{quote(name)}]"
            raise ValueError(f"labels={quote(name)} needs that kept field, and the default layout; {fix}")
        reader = self._kept[name]
        if self.classes is not None:
            for index, label in enumerate(self.column(name)):
                if label not in self._class_numbers:
                    raise DataError.at(*self._place(index), unknown_class(name, label, self.classes))
        elif len(self) and np.asarray(first := reader.value(0)).dtype.kind not in "biuf":
            raise ValueError(f"labels must be numbers or strings, but {quote(name)} holds {quote(first)}")
        if isinstance(reader, IdsReader) and (is_wrong := reader.stored_sizes != self._ids.stored_sizes).any():
            file, line = self._place(int(is_wrong.argmax()))
            raise DataError.at(file, line, f"{quote(name)} must have a label for each token, special ones included")
        return name

    def _sample(self, index: int) -> dict[str, Any]:
        [values] = self._ids.each([index])
        own: dict[str, Any] = {"tokens": unmarked(values)}
        if self._ids.info["masked"]:
            own["loss_mask"] = values >= 0
        if self._has_tags:
            own["labels"] = self._fields["tokens"].tags(index)
        if (images := _images_of(self)) is not None:
            own["images"] = [images.picture(index, number) for number in range(len(images.images(index)))]
        return own | super()._sample(index)

    def _described(self, index: int) -> dict[str, Any]:
        [values] = self._ids.each([index])
        ids, trained = unmarked(values), values >= 0
        described: dict[str, Any] = {"length": len(ids), "targets": int(trained[1:].sum()), "tokens": ids.tolist()}
        if (images := _images_of(self)) is not None:
            return described | images.described(index)
        if self._ids.encoder is not None:
            described["text"] = self.decode(ids)
        return described | ({"spans": self._ids.spans(values)} if self._ids.encoder or not trained.all() else {})

    def _exported(self) -> Iterator[dict[str, Any]]:
        for run in self._ids.runs(np.arange(len(self))):
            is_masked = run.values < 0
            ids = json_lists(unmarked(run.values), run.offsets)
            labels = json_lists(np.where(is_masked, IGNORED, run.values), run.offsets) if is_masked.any() else ids
            for own_ids, own_labels in zip(ids, labels, strict=True):
                yield {"tokens": own_ids} if own_ids == own_labels else {"input_ids": own_ids, "labels": own_labels}

    def _export_as(self, format: str, out: Path, *, overwrite: bool) -> None:
        from snugbatch.dialects import internlm, megatron

        if format == "internlm":
            return internlm.export(self._ids, out, overwrite=overwrite)
        if self._ids.masked:
            raise ValueError("Megatron's files cannot say which tokens carry no loss; export as 'jsonl', which does")
        ids = (run.values for run in self._ids.runs(np.arange(len(self))))
        return megatron.export(ids, self.sizes(), self.max_id, out, overwrite=overwrite)

    def _traits(self) -> dict[str, object]:
        own: dict[str, object] = {"layout": self.layout, "extras": self.extras, "labels": self._labels}
        own |= {"form": self._form, "classes": self.classes and tuple(self.classes)}
        return {**own, "masking": self._masking, "fixed_shapes": self._fixed_shapes, **super()._traits()}

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if strategy.resizes:
            raise ValueError("AspectBuckets is for images; tokens need Packed (--pack) or Padded (--budget)")
        if strategy.packs and (self._labels is not None or self._has_tags):
            raise ValueError("with labels, each sample needs a row of its own; use Padded (--budget or --batch-size)")
        if self._prompts and not (strategy.pads and strategy.overlong in ("error", "skip")):
            raise ValueError(
                "a prompt needs its end, and a row of its own; use Padded, with overlong='skip' if need be"
            )
        return super()._fit(data, strategy)

    def _sharing_obstacle(self) -> str | None:
        if self._has_images:
            return "share is for text alone, not for dialogues with images; leave it out"
        options = {"masking": self._masking, "labels": self._labels, "layout": self.layout}
        given = [f"{name}=" for name, value in options.items() if value is not None]
        given += [f"extras={quote(name)}" for name in self.extras if name in rows.EXTRAS and name != "indices"]
        if given:
            return f"share cannot be had with {given[0]}, which needs each sample's tokens apart; drop one of the two"
        return lack_of_prefixes(self._store)

    def _sequences(self, data: BaseDataset, strategy: Strategy) -> Sequences:
        return Sequences(read_prefixes(data._readers["tokens"]))

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        has_both = self._labels is not None and batch.filler.any() and not batch.filler.all()
        if has_both and _class_labels(data, batch, str(self._labels)).dtype.kind == "f":
            batch = batch.take(~batch.filler)  # No number tells a regression to pass over a filler.
        collate_text = partial(self._collate_text, data)
        if (images := _images_of(data)) is None:
            collated = collate_text(batch)
        else:
            collated = images.collate(data._readers["tokens"], batch, collate_text, blank=not self._prompts)
        return rows.for_generation(collated, batch, [*self._kept, "pixel_values"]) if self._prompts else collated

    def _collate_text(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        ids = data._readers["tokens"]
        if self.layout == "internlm":
            from snugbatch.dialects import internlm

            laid_out = rows.lay_out(batch, ids.read(internlm.looking_ahead(batch)), self.pad_id, shifted=True)
            collated = internlm.as_batch(batch, laid_out)
        else:
            laid_out = rows.lay_out(batch, pieces := ids.read(batch), self.pad_id)
            collated = rows.for_transformers(batch, laid_out, ids)
            if self._fixed_shapes:
                collated |= rows.fixed_shapes(batch, collated)
            cast(IdsReader, ids.lead).complete(collated, ids, batch)
            if self._masking is not None:
                collated |= self._masking.inputs_and_labels(batch, pieces, self.pad_id)
                del collated["num_items_in_batch"]
        if self._labels is not None:
            collated["labels"] = _class_labels(data, batch, self._labels)
            del collated["num_items_in_batch"]
        if self.extras:
            collated |= rows.extra_keys(batch, laid_out, self.extras)
            collated |= data._padded(batch, (name for name in self.extras if name in data._readers))
            if "source_ids" in self.extras:
                collated["source_ids"] = rows.per_token(batch, data._parts_of(batch.indices), padding=-1)
        return collated

    def _costs(self, data: BaseDataset, plan: Plan) -> list[Cost]:
        if not len(plan.truncated):
            return [Cost("no_target", 0)]
        ids, heads = data._readers["tokens"], _heads(plan)
        is_emptied = (ids.per_entry(IdsReader.targets, heads) == 0) & (self._labels is None)
        costs = [truncation_cost(data, "no_target", heads.indices[is_emptied], "with no target")]
        if (images := _images_of(data)) is not None:
            losing = heads.indices[images.lost_images(ids, heads) > 0]
            costs.append(truncation_cost(data, "lost_image", losing, "short of a whole image"))
        return costs


def _keys_together(field: Any, tags: Any) -> list[str]:
    """The two keys of a pair of texts, or of words and their tags; none if a sample is read from one."""
    if tags is None and not isinstance(field, list | tuple):
        return []
    keys = list(field) if tags is None else [field or "tokens", tags]
    if len(keys) != 2 or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"field must be one name, or two without tags, and tags one name; not {quote(keys)}")
    return keys


def _check(classes: Mapping[str, list[str]], needs_targets: bool, block: "Block", encoded: Mapping[str, Any]) -> None:
    from snugbatch.dialects.encoders import refuse_unknown_labels
    from snugbatch.dialects.tokens import warn_of_no_target

    refuse_unknown_labels(classes, block, encoded)
    if needs_targets:
        warn_of_no_target(block, encoded)


def _images_of(data: BaseDataset) -> "ImageIdsReader | None":
    lead: Any = data._readers["tokens"].lead
    return lead if "processor" in lead.traits() else None  # Its class is slow to import.


def _class_labels(data: BaseDataset, batch: BatchPlan, name: str) -> Array:
    """In the types that PyTorch's losses take. A filler's class is one that they pass over."""
    reader = data._readers[name]
    if isinstance(data._lead._readers[name], IdsReader):  # A label for each token, cut as the tokens are.
        labels = padded(reader.read(batch), batch.shape[0], IGNORED)
        own = batch.lengths.ravel() - data._readers["tokens"].per_entry(IdsReader.closing_lengths, batch)
        labels[(labels < 0) | ~length_mask(own, batch.shape[0])] = IGNORED
    else:
        values, numbers = data._padded(batch, [name])[name], cast(Tokens, data._lead)._class_numbers
        labels = np.asarray([numbers[value] for value in values] if numbers else values)
    labels = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
    if labels.dtype.kind == "i":
        labels[batch.filler] = IGNORED
    return labels


def _heads(plan: Plan) -> BatchPlan:
    """What the plan keeps of the samples that it truncates."""
    cut = plan.truncated
    flags = np.zeros(len(cut), bool)
    return BatchPlan(
        indices=cut,
        copies=np.zeros_like(cut),
        filler=flags,
        truncated=~flags,
        shape=(),
        lengths=plan.truncated_lengths,
        sizes=plan.sizes[cut],
        strategy=plan.strategy,
    )
