"""DPO with TRL, from JSON Lines in which each record has a "prompt", a "chosen" and a "rejected" in plain text.

python examples/dpo.py [FILE]

Dialogues would need a tokenizer with a chat template, which this one lacks.
"""

import copy
import os
import sys

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each trainer that is made.

import torch
import toy_data
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
from trl import DPOConfig, DPOTrainer

import snugbatch as sb
from snugbatch.integrations.transformers import TrainerMixin


class PlannedDPO(TrainerMixin, DPOTrainer):
    pass


path, tokenizer = sys.argv[1] if len(sys.argv) > 1 else toy_data.preferences(), ByT5Tokenizer()
data = sb.Preferences.build(path, "dpo.store", tokenizer=tokenizer, overwrite=True)
train, held_out = data.split(0.1)  # All the pairs of a prompt stay on one side.
strategy = sb.Packed(2048, share=True, max_length=512, overlong="skip")  # A pair's prompt is computed once.

config = GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, attn_pdrop=0, eos_token_id=None)
model = GPT2LMHeadModel(config)
args = DPOConfig(
    "dpo_output",
    num_train_epochs=3,
    learning_rate=0.001,
    eval_strategy="epoch",
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
    report_to="none",
)
trainer = PlannedDPO(
    model,
    ref_model=copy.deepcopy(model),
    args=args,
    processing_class=tokenizer,
    train_loader=sb.Loader(train, strategy),
    eval_loader=sb.Loader(held_out, strategy, shuffle=False),
)
trainer.train()

for entry in trainer.state.log_history:
    if "eval_loss" in entry:
        print(f"epoch {entry['epoch']:g}: loss {entry['eval_loss']:.3f}")
