"""A tiny SmolVLM on packed dialogues with images. Only its processor is downloaded.

python examples/vision_language.py [DIALOGUES]
"""

import sys
import tempfile

import torch
import toy_data
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Config

import snugbatch as sb
from snugbatch.integrations.transformers import check_packing

SIDE, PATCH, MERGED = 32, 8, 2

# Smaller tiles than the real model's, and at most four of them.
processor = AutoProcessor.from_pretrained(
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    size={"longest_edge": 2 * SIDE},
    max_image_size={"longest_edge": SIDE},
    image_seq_len=(SIDE // PATCH // MERGED) ** 2,
)
small = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
config = Idefics3Config(
    text_config={**small, "model_type": "llama", "vocab_size": len(processor.tokenizer)},
    vision_config={**small, "image_size": SIDE, "patch_size": PATCH},
    scale_factor=MERGED,
    image_token_id=processor.image_token_id,
    pad_token_id=processor.tokenizer.pad_token_id,
)
model = AutoModelForImageTextToText.from_config(config)
assert check_packing(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

with tempfile.TemporaryDirectory() as store:
    data = sb.Tokens.build(sys.argv[1] if len(sys.argv) > 1 else toy_data.dialogues(), store, processor=processor)
    loader = sb.Loader(data, sb.Packed(256), tensors="torch")
    for epoch in range(3):
        for batch in loader:  # with pixel_values, made as the batch is loaded
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch}: loss {loss.item():.3f}")
