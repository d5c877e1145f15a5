"""wav2vec2 with CTC, on batches of at most 20 seconds of sound.

python examples/speech_ctc.py [MANIFEST]
"""

import sys

import torch
import toy_data
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

import snugbatch as sb
from snugbatch import fields

data = sb.Records.build(
    sys.argv[1] if len(sys.argv) > 1 else toy_data.speech(),
    "speech.store",
    fields={"audio": fields.Audio(sample_rate=16_000), "labels": fields.Text("text", tokenizer="bytes")},
    overwrite=True,
)
loader = sb.Loader(data, sb.Padded("20s"))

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

for batch in loader:
    clips = [row[:length] for row, length in zip(batch["audio"], batch["audio_lengths"], strict=True)]
    inputs = extractor(clips, sampling_rate=16_000, padding=True, return_tensors="pt")  # normalises each clip alone
    labels = torch.from_numpy(batch["labels"])  # -100 on padding
    loss = model(**inputs, labels=labels).loss / (labels >= 0).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"epoch 0, {len(clips)} clips: loss {loss.item():.3f}")
