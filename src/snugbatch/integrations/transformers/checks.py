"""What Trainer verifies before the first step, since each of these would otherwise go wrong late or silently."""

from typing import Any

from snugbatch.core.problems import DataError, quote
from snugbatch.datasets.mix import Mix
from snugbatch.integrations.transformers.models import language_model_in
from snugbatch.loading.loader import Loader


def check_loader(name: str, loader: object, args: Any, *, ranks: int) -> None:
    """`ranks` is the number of processes that Trainer feeds different data."""
    if not isinstance(loader, Loader):
        raise TypeError(f"{name} must be a snugbatch Loader, not {quote(loader)}")
    if loader.world_size != ranks:
        raise ValueError(
            f"{name} has world_size={loader.world_size}, but Trainer runs on {ranks}; leave rank and world_size to "
            "the loader's defaults, and under torchrun without a GPU set use_cpu=True in the training arguments"
        )
    if ranks == args.world_size and loader.rank != args.process_index:
        raise ValueError(f"{name} has rank={loader.rank} in process {args.process_index}; leave rank to its default")
    if getattr(_first_part(loader.data), "layout", None) == "internlm":
        raise ValueError(f"{name} has layout='internlm', whose labels transformers would shift again; use layout=None")
    if args.n_gpu > 1:
        raise ValueError(
            f"one process sees {args.n_gpu} GPUs, and DataParallel would cut planned batches apart; start one process "
            "for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one"
        )


def check_training(loader: Loader, args: Any) -> None:
    if len({loader.accumulation, args.gradient_accumulation_steps} - {1}) > 1:
        raise ValueError(
            f"train_loader has accumulation={loader.accumulation}, but the training arguments have "
            f"gradient_accumulation_steps={args.gradient_accumulation_steps}; set only one of them, or both the same"
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change planned batches; turn it off and lower the budget")


def check_batches(loader: Loader) -> None:
    """An epoch of fractional repeats may be empty by chance, and the next one not."""
    repeats = loader.data.repeats()
    if len(loader) == 0 and (repeats is None or not repeats.any() or loader.plan.stats.skipped):
        raise ValueError("train_loader has no batch: its data is empty, or the strategy skips every sample")


def check_vocabulary(data: Any, model: Any) -> None:
    """For stores of tokens or pairs, and a model with a table of embeddings."""
    kind, model = getattr(data, "kind", None), language_model_in(model)
    if kind not in ("tokens", "pairs") or model is None:
        return
    size = model.get_input_embeddings().num_embeddings
    if kind == "tokens":
        if (pad_id := _first_part(data).pad_id) >= size:
            raise ValueError(f"pad_id is {pad_id}, but the model's vocabulary has {size:,} ids; set a lower pad_id")
        if (sample := data.first_sample_with_id_from(size)) is not None:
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


def _first_part(data: Any) -> Any:
    """The dataset whose options a mix collates with."""
    return _first_part(data.parts[0]) if isinstance(data, Mix) else data
