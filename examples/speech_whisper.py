"""Whisper, which pads every clip to its window, so that only the transcripts need a budget.

python examples/speech_whisper.py [MANIFEST]
"""

import sys

import torch
import toy_data
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

import snugbatch as sb
from snugbatch import fields

WINDOW = 8  # seconds; the published models have 30

data = sb.Records.build(
    sys.argv[1] if len(sys.argv) > 1 else toy_data.speech(),
    "whisper.store",
    fields={"audio": fields.Audio(), "labels": fields.Text("text", tokenizer="bytes", eos=True)},
    overwrite=True,
)
# The extractor would cut a longer clip without a word, and leave its transcript whole. max_length names it instead.
loader = sb.Loader(data, sb.Padded({"labels": 320}, batch_size=16, max_length=f"{WINDOW}s"))

extractor = WhisperFeatureExtractor(chunk_length=WINDOW)
layer = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in layer.items()}
special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 256)
config = WhisperConfig(vocab_size=257, d_model=32, max_source_positions=50 * WINDOW, **sizes, **special)
model = WhisperForConditionalGeneration(config).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for batch in loader:
    features = extractor(batch["audio"], sampling_rate=16_000, return_tensors="pt").input_features
    loss = model(input_features=features, labels=torch.from_numpy(batch["labels"])).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"epoch 0, {len(features)} clips: loss {loss.item():.3f}")
