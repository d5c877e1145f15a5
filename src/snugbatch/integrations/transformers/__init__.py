"""Training transformers models on planned batches."""

from snugbatch.core.extras import require

require("torch", extra="torch,hf", purpose="Training with transformers")
require("transformers", extra="torch,hf", purpose="Training with transformers")
require("accelerate", extra="torch,hf", purpose="Training with transformers")

from snugbatch.integrations.transformers.attention import use_packed_attention  # noqa: E402
from snugbatch.integrations.transformers.logits import logits_at_targets  # noqa: E402
from snugbatch.integrations.transformers.packing import check_packing  # noqa: E402
from snugbatch.integrations.transformers.trainer import Seq2SeqTrainer, Trainer, TrainerMixin  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "check_packing", "logits_at_targets", "use_packed_attention"]
