"""wav2vec2 with CTC, on batches of at most 20 seconds of sound at varied speeds. It evaluates, and resumes exactly.

python examples/speech_ctc.py [MANIFEST or FOLDER]
"""

import sys
from pathlib import Path

import torch
import toy_data
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

import snugbatch as sb
from snugbatch import fields

EPOCHS, CHECKPOINT = 1, Path("speech_ctc.pt")

sb.Records.build(
    sys.argv[1] if len(sys.argv) > 1 else toy_data.speech(),
    "speech.store",
    fields={"audio": fields.Audio(sample_rate=16_000), "labels": fields.Text("text", tokenizer="bytes")},
    overwrite=True,
)
train, held_out = sb.Records("speech.store", speed=(0.9, 1.0, 1.1)).split(0.1)  # held_out keeps its own speed
loader = sb.Loader(train, sb.Padded("20s"))

extractor = Wav2Vec2FeatureExtractor(return_attention_mask=True)
config = Wav2Vec2Config(
    vocab_size=257,
    pad_token_id=256,  # CTC's blank, after the bytes
    conv_dim=(16, 16),
    conv_kernel=(80, 8),
    conv_stride=(40, 8),
    feat_extract_norm="layer",
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_conv_pos_embeddings=16,
    apply_spec_augment=False,
    ctc_loss_reduction="sum",
)
model = Wav2Vec2ForCTC(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
if CHECKPOINT.exists():
    for name, state in torch.load(CHECKPOINT).items():
        parts[name].load_state_dict(state)


def summed_loss(batch):
    clips = [row[:length] for row, length in zip(batch["audio"], batch["audio_lengths"], strict=True)]
    inputs = extractor(clips, sampling_rate=16_000, padding=True, return_tensors="pt")  # normalises each clip alone
    return model(**inputs, labels=torch.from_numpy(batch["labels"])).loss  # The labels have -100 on padding.


for epoch in range(loader.epoch, EPOCHS):
    for batch in loader:
        loss = summed_loss(batch) / batch["labels_lengths"].sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}, {len(batch['audio'])} clips: loss {loss.item():.3f}")
        if loader.step % 5 == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)

model.eval()
with torch.no_grad():
    total = sum(summed_loss(batch).item() for batch in sb.Loader(held_out, sb.Padded("20s"), shuffle=False))
print(f"held out: loss {total / held_out.sizes()[:, 1].sum():.3f}")
CHECKPOINT.unlink(missing_ok=True)
