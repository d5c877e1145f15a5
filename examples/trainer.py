"""With transformers' Trainer: training, evaluation and checkpoints, on one process or under torchrun.

python examples/trainer.py [STORE]
"""

import sys

import torch
import toy_data
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer

data = sb.Tokens(sys.argv[1] if len(sys.argv) > 1 else toy_data.tokens())
train, held_out = data.split(0.1)
strategy = sb.Packed(128, rows=4, overlong="split")

model = GPT2LMHeadModel(GPT2Config(vocab_size=data.max_id + 1, n_embd=32, n_layer=1, n_head=2, eos_token_id=None))
args = TrainingArguments(
    "trainer_output",
    num_train_epochs=3,
    learning_rate=0.01,
    eval_strategy="epoch",
    save_strategy="epoch",
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
trainer = Trainer(
    model, args, train_loader=sb.Loader(train, strategy), eval_loader=sb.Loader(held_out, strategy, shuffle=False)
)
trainer.train()  # resume_from_checkpoint=True goes on from the last checkpoint, on any number of ranks

for entry in trainer.state.log_history:
    if "eval_loss" in entry:
        print(f"epoch {entry['epoch']:g}: loss {entry['eval_loss']:.3f}")
