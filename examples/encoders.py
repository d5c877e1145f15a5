"""Three jobs for BERT: a classifier of sentence pairs, a tagger and an embedding model. Each is stopped and resumed.

python examples/encoders.py
"""

from pathlib import Path

import torch
import toy_data
from transformers import BertConfig, BertForSequenceClassification, BertForTokenClassification, BertModel

import snugbatch as sb

EPOCHS, CHECKPOINT = 3, Path("encoders.pt")
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
tokenizer, file = toy_data.word_tokenizer(), toy_data.annotated_pairs()


def own_loss(model, batch):
    return model(**batch).loss


def contrastive_loss(model, batch):
    """Each query must pick its own passage out of the batch."""

    def embedded(name):
        mask = torch.arange(batch[name].shape[1]) < batch[f"{name}_lengths"][:, None]
        states = model(batch[name], attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    scores = embedded("query") @ embedded("passage").T * 10
    return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def train(data, strategy, model, loss_of, epochs):
    training, held_out = data.split(0.1)
    loader, optimizer = sb.Loader(training, strategy, tensors="torch"), torch.optim.AdamW(model.parameters(), 0.005)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in (torch.load(CHECKPOINT) if CHECKPOINT.exists() else {}).items():
        parts[name].load_state_dict(state)
    for epoch in range(loader.epoch, epochs):
        model.train()
        for batch in loader:
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
        model.eval()
        losses = [loss_of(model, own).item() for own in sb.Loader(held_out, strategy, shuffle=False, tensors="torch")]
        print(f"epoch {epoch} of {type(model).__name__}: loss {sum(losses) / len(losses):.3f}")


def stop_and_resume(data, strategy, model_class, loss_of, **config):
    for epochs in (1, EPOCHS):
        train(data, strategy, model_class(BertConfig(**SIZES, **config)), loss_of, epochs)
    CHECKPOINT.unlink()


options = {"tokenizer": tokenizer, "overwrite": True}
padded = sb.Padded(batch_size=16, max_length=20, overlong="truncate")

sb.Tokens.build(file, "pairs.store", field=("query", "other"), keep=["label"], **options)
pairs = sb.Tokens("pairs.store", labels="label")
stop_and_resume(pairs, padded, BertForSequenceClassification, own_loss, num_labels=len(pairs.classes))

words = sb.Tokens.build(file, "words.store", field="words", tags="tags", ignore=["label"], **options)
stop_and_resume(words, padded, BertForTokenClassification, own_loss, num_labels=len(words.classes))

fields = {name: sb.fields.Text(tokenizer=tokenizer) for name in ("query", "passage")}
passages = sb.Records.build(file, "passages.store", fields=fields, overwrite=True)
stop_and_resume(passages, sb.Padded(batch_size=16, sort=False, distinct=True), BertModel, contrastive_loss)
