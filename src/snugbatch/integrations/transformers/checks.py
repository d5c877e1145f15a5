"""What Trainer verifies before the first step, since each of these would otherwise go wrong late or silently."""

from typing import Any

import transformers

from snugbatch.core.problems import DataError, quote, warn
from snugbatch.datasets.mix import Mix
from snugbatch.fields.ids import first_with_id_from
from snugbatch.fields.preference import SIDES
from snugbatch.integrations.transformers import trl
from snugbatch.integrations.transformers.losses import head_of, own_loss
from snugbatch.integrations.transformers.models import language_model_in, takes_4d_mask, token_table_of, unwrapped
from snugbatch.integrations.transformers.packing import NO_4D_MASK
from snugbatch.integrations.vocabularies import check_tokenizer
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream

_MASKING = "open the data as Tokens(path, masking=0.15), which draws the masks from the seed"
_PADDING_COLLATORS = (
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorWithFlattening",
    "DataCollatorForLanguageModeling",
    "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
    "DataCollatorForPreference",
)


def place_loader(name: str, loader: object, trainer: Any, *, replicas: int) -> None:
    """Give a loader this process's data-parallel rank: `replicas` processes in a row take the same batches."""
    args = trainer.args
    rank, ranks = args.process_index // replicas, args.world_size // replicas
    if not (isinstance(loader, Loader) or (name == "train_loader" and isinstance(loader, Stream))):
        raise TypeError(
            f"{name} must be a snugbatch Loader{' or Stream' * (name == 'train_loader')}, not {quote(loader)}"
        )
    if loader.world_size not in (ranks, args.world_size):
        raise ValueError(
            f"{name} has world_size={loader.world_size}, but Trainer runs on {ranks}; leave rank and world_size to "
            "the loader's defaults, and under torchrun without a GPU set use_cpu=True in the training arguments"
        )
    if loader.rank != (rank if loader.world_size == ranks else args.process_index):
        raise ValueError(f"{name} has rank={loader.rank} in process {args.process_index}; leave rank to its default")
    loader._set_ranks(rank=rank, world_size=ranks, accumulation=loader.accumulation)
    if any(getattr(_first_part(data), "layout", None) == "internlm" for data in loader._datasets):
        raise ValueError(f"{name} has layout='internlm', whose labels transformers would shift again; use layout=None")


def check_parallelism(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"one process sees {trainer.args.n_gpu} GPUs, and DataParallel would cut planned batches apart; start one "
            "process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one"
        )
    if trainer.get_sp_size() > 1:
        raise ValueError(
            "DeepSpeed's sequence parallelism (sp_size) trades batches between ranks, which a loader's cannot be; use "
            "context parallelism (cp_size) instead"
        )
    if getattr(getattr(getattr(trainer.model, "config", None), "distributed_config", None), "pp_size", 1) > 1:
        raise ValueError("Trainer has no data-parallel rank under pipeline parallelism (pp_size); use a plain loop")


def check_training(loader: Loader | Stream, args: Any) -> None:
    steps = args.gradient_accumulation_steps
    if len({loader.accumulation, steps} - {1}) > 1:
        raise ValueError(
            f"train_loader has accumulation={loader.accumulation}, but the training arguments have "
            f"gradient_accumulation_steps={steps}; set only one of them, or both the same"
        )
    if loader.accumulation > steps and getattr(args, "hf_deepspeed_config", None) is not None:
        raise ValueError(
            f"train_loader has accumulation={loader.accumulation}, but DeepSpeed's config was filled in when the "
            f"training arguments were made; give those gradient_accumulation_steps={loader.accumulation}"
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change planned batches; turn it off and lower the budget")


def check_collator(collator: Any, loader: Loader | Stream, *, has_other_use: bool) -> None:
    """A loader collates its own batches. That is an error where the collator would have done more than pad."""
    name, masks = getattr(collator, "__name__", type(collator).__name__), getattr(collator, "mlm", False)
    unused = f"data_collator={name} cannot be applied to a loader's batches, which are collated already"
    if masks and not all(map(_is_masked, loader._datasets)):
        raise ValueError(f"{unused}; leave it out, and {_MASKING}")
    if not (has_other_use or name in _PADDING_COLLATORS):
        raise ValueError(f"{unused}; do its work in the collate function of sb.Records(path, collate=...) or sb.wrap")
    warn(unused if has_other_use else f"{unused}; leave it out")


def check_fit(loader: Loader | Stream, trainer: Any) -> None:
    """Whether the data is what this trainer and its model learn from."""
    model, on_pairs = unwrapped(trainer.model), trl.compares_pairs(trainer)
    for data in loader._datasets:
        kind, first = getattr(data, "kind", None), _first_part(data)
        if on_pairs and kind == "tokens":
            raise ValueError(f"{trl.trainers_in(trainer)[0]} compares pairs of answers; give it sb.Preferences")
        if kind == "preferences" and "SFTTrainer" in trl.trainers_in(trainer):
            raise ValueError(
                "SFTTrainer would learn the rejected answers too; give it Tokens built with field='chosen'"
            )
        if kind == "preferences" and any(strategy.packs for strategy in loader._strategies):
            if not (on_pairs or own_loss(trainer) or trainer.compute_loss_func):
                raise ValueError("the model's own loss would learn the rejected answers too; use TRL's DPOTrainer")
            if "RewardTrainer" in trl.trainers_in(trainer) and not hasattr(model, "score"):
                raise ValueError(f"{type(model).__name__} scores a whole row, not its last token; use sb.Padded")
        if kind == "tokens" and head_of(model).endswith("ForMaskedLM") and not (_is_masked(data) or first._labels):
            raise ValueError(f"without masks, {type(model).__name__} would only learn to copy its input; {_MASKING}")
        if _is_masked(data) and head_of(model).endswith(("ForCausalLM", "LMHeadModel")):
            raise ValueError(f"{type(model).__name__} predicts the next token, not masked ones; leave masking= out")
        # A decoder with a head that scores a row reads it at the last token that is not its own pad token.
        own_pad = getattr(model.config.get_text_config(), "pad_token_id", None) if hasattr(model, "score") else None
        if head_of(model).endswith("ForSequenceClassification") and own_pad not in (
            None,
            getattr(first, "pad_id", own_pad),
        ):
            raise ValueError(
                f"the data's pad_id is {first.pad_id}, but {type(model).__name__} finds the end of a row by the id "
                f"{own_pad}, and would score the padding; open the data with pad_id={own_pad}"
            )
        if "attention_mask" in getattr(first, "extras", ()) and not takes_4d_mask(model):
            raise ValueError(NO_4D_MASK)
        check_tokenizer(data, getattr(trainer.processing_class, "tokenizer", trainer.processing_class))
        _check_vocabulary(data, trainer.model)
        _check_sound(data, model, trainer.processing_class)


def warn_of_skips(name: str, loader: Loader | Stream) -> None:
    if isinstance(loader, Loader) and (skipped := len(loader.plan.skipped)):
        warn(f"{name} skips {skipped:,} of its {len(loader.data):,} samples as too long or short for {loader.strategy}")


def check_generation(trainer: Any) -> None:
    if not getattr(trainer.args, "predict_with_generate", False):
        return
    if not isinstance(trainer, transformers.Seq2SeqTrainer):
        warn("predict_with_generate has no effect here; use Seq2SeqTrainer from snugbatch.integrations.transformers")
    elif not unwrapped(trainer.model).config.is_encoder_decoder:
        raise ValueError("predict_with_generate needs an encoder-decoder: a decoder's batches hold the answers already")


def _check_vocabulary(data: Any, model: Any) -> None:
    """For stores of tokens or pairs, and a model with a table of embeddings."""
    kind, model = getattr(data, "kind", None), language_model_in(model)
    if kind not in ("tokens", "preferences", "pairs") or model is None:
        return
    size = token_table_of(model).num_embeddings
    if (pad_id := getattr(_first_part(data), "pad_id", 0)) >= size:
        raise ValueError(f"pad_id is {pad_id}, but the model's vocabulary has {size:,} ids; set a lower pad_id")
    if kind == "preferences":
        for side in SIDES:
            if (sample := first_with_id_from(data._readers[side], size)) is not None:
                _check_sample(data, sample, {side: size})
    elif kind == "tokens":
        if (masking := _first_part(data)._masking) and (used := max(masking.mask_id + 1, masking.vocab_size)) > size:
            raise ValueError(f"masking draws from {used:,} ids, but the model's vocabulary has {size:,}")
        if _knows_max_id(data) and (sample := data.first_sample_with_id_from(size)) is not None:
            _check_sample(data, sample, {"tokens": size})
    else:
        sizes = {"source": size, "target": getattr(model.get_output_embeddings(), "out_features", size)}
        if any(used > known for used, known in zip(_first_part(data).vocab_sizes, sizes.values(), strict=True)):
            for sample in range(len(data)):
                _check_sample(data, sample, sizes)


def _check_sample(data: Any, sample: int, sizes: dict[str, int]) -> None:
    for field, size in sizes.items():
        if (highest := data[sample][field].max(initial=0)) >= size:
            file, line = data.place(sample)
            message = (
                f"sample {sample} has token id {highest}, but the model's vocabulary has {size:,} ids; build the data "
                "with this model's tokenizer, or call model.resize_token_embeddings"
            )
            raise DataError.at(file, line, message)


def _check_sound(data: Any, model: Any, processor: Any) -> None:
    wanted = getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", None)
    takes_waveforms = getattr(model, "main_input_name", None) == "input_values"
    for name, reader in getattr(data, "_readers", {}).items():
        if wanted and reader.sample_rate not in (None, wanted):
            raise ValueError(
                f"{name} has {reader.sample_rate:,} samples a second, but the feature extractor takes {wanted:,}; "
                f"build the store with Audio(sample_rate={wanted})"
            )
        if name == "audio" and reader.sample_rate and not wanted and takes_waveforms:
            warn(
                f"{type(model).__name__} gets the audio as it is stored, though most such models expect it normalised;"
                " pass its feature extractor as processing_class=, or name the field 'input_values' if it needs none"
            )


def _knows_max_id(data: Any) -> bool:
    """Megatron's files do not say, and every rank would have to read them whole."""
    return all(map(_knows_max_id, data.parts)) if isinstance(data, Mix) else data._ids.info["max_id"] is not None


def _is_masked(data: Any) -> bool:
    return getattr(_first_part(data), "_masking", None) is not None


def _first_part(data: Any) -> Any:
    """The dataset whose options a mix collates with."""
    return _first_part(data.parts[0]) if isinstance(data, Mix) else data
