"""A Lightning module that notes what it trains on, and a run of it."""

import logging

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import snugbatch as sb
from snugbatch.integrations.lightning import DataModule
from tests.integrations.tiny import tiny_model

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

STRATEGY = sb.Padded(batch_size=1)


def uneven(store):
    """Data whose epochs have 3, 6, 5 and 3 samples."""
    data = sb.Tokens(store, extras=["indices"])
    return sb.Mix([data], weights=[1], by="samples", total=4)


class Module(lightning.LightningModule):
    def __init__(self, model=None, *, scheduled=False, rate=0.1):
        super().__init__()
        self.model, self.scheduled, self.rate, self.seen = model or tiny_model(num_hidden_layers=1), scheduled, rate, []

    def training_step(self, batch):
        if "indices" in batch:
            self.seen.append((self.current_epoch, batch["indices"][batch["labels"].ne(-100).any(1)].tolist()))
        return self.model(**batch).loss

    def validation_step(self, batch):
        loss = self.model(**batch).loss.nan_to_num()
        self.log("val_loss", loss, batch_size=getattr(self.trainer.datamodule, "count", 1), sync_dist=True)

    def configure_optimizers(self):
        if not self.scheduled:
            return torch.optim.SGD(self.parameters(), self.rate)
        optimizer, steps = torch.optim.AdamW(self.parameters(), 0.01), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def trainer(folder, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return lightning.Trainer(
        default_root_dir=folder, callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **options
    )


def saver(folder, **options):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)


def fit(store, folder, *, checkpoint=None, accumulation=2, **options):
    """Three epochs with a schedule, so that a step too few or too many shows in the weights."""
    module, held_out = Module(scheduled=True), sb.Tokens(store).select(range(2))
    loaders = sb.Loader(uneven(store), STRATEGY, accumulation=accumulation), sb.Loader(held_out, sb.Padded(64))
    trainer(folder, **{"max_epochs": 3} | options).fit(module, DataModule(*loaders), ckpt_path=checkpoint)
    return module
