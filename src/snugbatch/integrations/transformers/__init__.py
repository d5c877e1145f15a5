"""Training transformers models on planned batches."""

from snugbatch.core.extras import require

require("torch", extra="torch,hf", purpose="Training with transformers")
require("transformers", extra="torch,hf", purpose="Training with transformers")
require("accelerate", extra="torch,hf", purpose="Training with transformers")

from snugbatch.integrations.transformers.packing import check_packing  # noqa: E402
from snugbatch.integrations.transformers.trainer import Seq2SeqTrainer, Trainer, TrainerMixin  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "check_packing"]
