"""What Trainer verifies before the first step, since each of these would otherwise go wrong late or silently."""

from typing import Any

from snugbatch.core.problems import DataError, quote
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
    if args.n_gpu > 1:
        raise ValueError(
            f"one process sees {args.n_gpu} GPUs, and DataParallel would cut planned batches apart; start one process "
            "for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one"
        )


def check_training(loader: Loader, args: Any) -> None:
    if loader.accumulation != args.gradient_accumulation_steps:
        raise ValueError(
            f"train_loader has accumulation={loader.accumulation}, but the training arguments have "
            f"gradient_accumulation_steps={args.gradient_accumulation_steps}; give both the same number"
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change planned batches; turn it off and lower the budget")
    repeats = loader.data.repeats()
    if len(loader) == 0 and (repeats is None or not repeats.any() or loader.plan.stats.skipped):
        raise ValueError("train_loader has no batch: its data is empty, or the strategy skips every sample")


def check_vocabulary(data: Any, model: Any) -> None:
    """For a dataset that knows its highest id, and a model with a table of embeddings."""
    if not (hasattr(data, "first_sample_with_id_from") and hasattr(model, "get_input_embeddings")):
        return
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size is None:
        return
    fix = "build the data with this model's tokenizer, or call model.resize_token_embeddings"
    if data.max_id >= size and (sample := data.first_sample_with_id_from(size)) is not None:
        token = abs(data[sample]["tokens"]).max()
        file, line = data.place(sample)
        message = f"sample {sample} has token id {token}, but the model's vocabulary has {size:,} ids; {fix}"
        raise DataError.at(file, line, message)
    if getattr(data, "pad_id", 0) >= size:
        raise ValueError(
            f"pad_id is {data.pad_id}, but the model's vocabulary has {size:,} ids; open the data with another"
        )
