"""With Lightning: true epoch lengths, accumulation and validation, on any number of devices.

python examples/lightning_module.py [STORE]
"""

import sys

import lightning
import torch
import toy_data
from transformers import GPT2Config, GPT2LMHeadModel

import snugbatch as sb
from snugbatch.integrations.lightning import DataModule


class LanguageModel(lightning.LightningModule):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.model = GPT2LMHeadModel(
            GPT2Config(vocab_size=vocab_size, n_embd=32, n_layer=1, n_head=2, eos_token_id=None)
        )

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=self.trainer.datamodule.count, sync_dist=True)

    def on_train_epoch_end(self) -> None:
        self.print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['val_loss']:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


data = sb.Tokens(sys.argv[1] if len(sys.argv) > 1 else toy_data.tokens())
train, held_out = data.split(0.1)
strategy = sb.Packed(128, rows=2, overlong="split")
loaders = sb.Loader(train, strategy, accumulation=2), sb.Loader(held_out, strategy, shuffle=False)

trainer = lightning.Trainer(default_root_dir="lightning_output", max_epochs=3, logger=False, enable_progress_bar=False)
trainer.fit(LanguageModel(data.max_id + 1), DataModule(*loaders))  # ckpt_path= goes on from any checkpoint
