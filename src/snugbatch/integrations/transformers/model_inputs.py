"""From a loader's batch to the inputs that a model takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from snugbatch.core.types import Batch
from snugbatch.integrations.transformers import trl
from snugbatch.integrations.transformers.losses import own_loss
from snugbatch.integrations.transformers.models import key_filter, unwrapped
from snugbatch.loading.tensors import Tensors
from snugbatch.tokenizing.marks import IGNORED

_SOUND_INPUTS = ("input_values", "input_features")


class Adapter(NamedTuple):
    """The two stages from a batch to a model's inputs."""

    #: For a loader's workers, so it reads nothing that training changes.
    ahead: Callable[[Batch], Batch]
    #: For the training thread.
    at_hand: Callable[[Batch], Batch]


def batch_adapter(trainer: Any, *, generates: bool = False, reference: Any = None) -> Adapter:
    """`reference` has the log-probabilities of each sample's two sides, if DPO's were computed beforehand."""
    args, model = trainer.args, unwrapped(trainer.model)
    pins = args.dataloader_pin_memory and args.device.type == "cuda"
    tensors, pinning = Tensors("torch"), Tensors("torch", args.device if pins else None)
    loss_is_outside = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    kept = [*trainer.label_names, *(["labels"] if loss_is_outside else [])]
    if trl.compares_pairs(trainer):
        accepted = trl.pair_filter(trainer)
    else:  # `generate` refuses the keys that `forward` passes over.
        accepted = key_filter(model if generates else trainer.model, keep=kept, named_only=generates)
    needs_decoder_inputs = loss_is_outside and getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    extractor = getattr(trainer.processing_class, "feature_extractor", trainer.processing_class)

    passes_bounds = not own_loss(trainer) and "node_bounds" in accepted({"node_bounds": None})

    def adapt(batch: Batch) -> Batch:
        batch = tensors.convert(batch)
        batch.pop("num_items_in_batch", None)  # Counted by the trainer instead, so that any dataset and model will do.
        if passes_bounds and "node_bounds" in batch:
            del batch["attention_mask"]  # Trainer has readied the model, and would take this guard for a tensor.
        if reference is not None:
            batch |= zip(trl.REFERENCE_KEYS, reference[batch["indices"].cpu()].unbind(1), strict=True)
        if (main := getattr(model, "main_input_name", None)) in _SOUND_INPUTS and "attention_mask" not in batch:
            _name_sound(batch, main, extractor)
        if "input_ids_lengths" in batch and "attention_mask" not in batch:  # as from Records
            batch["attention_mask"] = _mask(batch["input_ids"], batch["input_ids_lengths"])
        if needs_decoder_inputs and "labels" in batch and "decoder_input_ids" not in batch:
            batch["decoder_input_ids"] = _decoder_inputs(model, batch["labels"])  # The model will not see the labels.
        return pinning.pin(accepted(batch) if args.remove_unused_columns else batch)

    return Adapter(adapt, partial(_with_mask_for, model))


def _with_mask_for(model: Any, batch: Batch) -> Batch:
    """Gives a 4-D mask the type that the model has by now."""
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.ndim == 4 and mask.is_floating_point():
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), mask.dtype)
        batch["attention_mask"] = mask.to(dtype).clamp(min=torch.finfo(dtype).min)
    return batch


def _name_sound(batch: Batch, main: str, extractor: Any) -> None:
    """A padded field named "audio" goes through the feature extractor. One with the model's name is taken as it is."""
    name = main if main in batch else "audio"
    if f"{name}_lengths" not in batch:
        return
    sound, lengths = batch.pop(name), batch.pop(f"{name}_lengths")
    if name != main and hasattr(extractor, "sampling_rate"):
        clips = [clip[:length] for clip, length in zip(sound.cpu().numpy(), lengths.tolist(), strict=True)]
        if (longest := int(lengths.max())) > getattr(extractor, "n_samples", longest):
            rate = extractor.sampling_rate
            raise ValueError(
                f"the feature extractor would cut a clip of {longest / rate:g} s and leave its transcript whole; give"
                f" the strategy max_length='{extractor.n_samples / rate:g}s' and overlong='skip'"
            )
        padding = {"padding": True} if main == "input_values" else {}  # Whisper's pads to its own fixed length.
        options = {"sampling_rate": extractor.sampling_rate, "return_attention_mask": True, "return_tensors": "pt"}
        batch.update(extractor(clips, **options, **padding))
    elif name == main or main == "input_values":
        batch[main] = sound
        batch["attention_mask"] = _mask(sound, lengths)
    else:
        raise ValueError("this model takes features of the audio; pass its feature extractor as processing_class=")
    for bookkeeping in ("labels_lengths", "indices", "loss_weights"):  # which `generate` would refuse
        batch.pop(bookkeeping, None)


def _mask(padded: Any, lengths: Any) -> Any:
    return (torch.arange(padded.shape[1], device=lengths.device) < lengths[:, None]).long()


def _decoder_inputs(model: Any, labels: Any) -> Any:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id)
