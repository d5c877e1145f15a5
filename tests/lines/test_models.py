"""What CTC models and TrOCR need: grey images, a tokenizer's ids, no labels, and CTC's decoding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.tokenizing.ctc import best_paths
from tests.hub import tokenizer_folder
from tests.lines.test_batches import THREE, only_batch


def test_one_channel_is_pillows_grey(build):
    data = sb.Lines(build(THREE).path, channels=1)
    batch = only_batch(data)
    assert batch["images"].shape == (3, 1, 32, 100)
    for (plane,), index, width in zip(batch["images"], batch["indices"], batch["widths"], strict=True):
        assert np.array_equal(plane[:, :width], np.asarray(data.image(index).convert("L"), np.float32) / 255)
        assert (plane[:, width:] == 1).all()
    with pytest.raises(ValueError, match="channels"):
        sb.Mix([data, sb.Lines(data.path)])


@given(st.lists(st.integers(0, 3)), st.integers(0, 3))
def test_collapsing_equals_its_plain_twin(frames, blank):
    plain = [n for i, n in enumerate(frames) if n != blank and (not i or frames[i - 1] != n)]
    assert best_paths(frames, None, blank) == plain


def test_ctc_decoding(build):
    data = build(THREE)
    frames = np.array([[4, 4, 0, 4, 5, 5, 0, 6], [0, 0, 6, 6, 0, 4, 4, 4]])
    assert data.decode_ctc(frames) == ["aabc", "ca"]
    assert data.decode_ctc(frames, np.array([6, 4])) == ["aab", "c"]
    assert data.decode_ctc([7, 4, 7, 4], blank=7) == "aa"
    with pytest.raises(TypeError, match=r"pass logits.argmax\(-1\)"):
        data.decode_ctc(np.zeros((2, 8), np.float32))
    with pytest.raises(ValueError, match=r"as \[B, T\], not \[T, B\]"):
        data.decode_ctc(frames.T, [6, 4])


@pytest.mark.parametrize("source", ["folder", "paths", "labelled", "records"])
def test_lines_without_labels(build, tmp_path, source):
    train = build(THREE, out="train")
    (tmp_path / "paths.txt").write_text("a.png\nb.png\nc.png\n")
    records = [{"image": str(tmp_path / line["path"])} for line in train]
    sources = {"folder": tmp_path, "paths": tmp_path / "paths.txt", "labelled": tmp_path / "labels.txt"}
    data = sb.Lines.build(sources.get(source, records), tmp_path / "new", labels=False, alphabet=train)
    batch = only_batch(data)
    assert list(batch) == ["images", "widths", "indices", "loss_weights"]
    assert np.array_equal(batch["images"], only_batch(train)["images"])
    assert (list(data[1]), data[1]["path"][-5:], data.decode_ctc([5, 5, 4])) == (["path", "width"], "b.png", "ba")


def test_a_folder_without_labels_names_the_option(build, tmp_path, cli):
    assert "for inference pass labels=False (--no-labels)" in cli("build", "lines", tmp_path, "-o", tmp_path / "s").err
    assert cli("build", "lines", tmp_path, "-o", tmp_path / "s", "--no-labels", "--json").json["samples"] == 3
    assert cli("show", tmp_path / "s").status == 0
    assert cli("plan", tmp_path / "s", "--batch-size", 2, "--html", tmp_path / "report.html").status == 0


def test_trocr_trains_on_a_tokenizers_ids(build):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder("FacebookAI/roberta-base"))
    texts = ["Total: $12.50", "café au lait, two", "x"]
    rows = "".join(f"{name}.png\t{text}\n" for name, text in zip("abc", texts, strict=True))
    built = build(rows, tokenizer=tokenizer, min_width=32, max_width=32)
    assert [line["ids"].tolist() for line in built] == tokenizer(texts)["input_ids"]
    assert (built.vocab_size, built.encode("cafe\u0301").tolist()) == (len(tokenizer), tokenizer.encode("café"))
    plain = only_batch(built)
    assert built.decode(plain["labels"]) == [texts[index] for index in plain["indices"]]
    assert built.decode([tokenizer.eos_token_id, *tokenizer.encode("x"), tokenizer.pad_token_id]) == "x"

    data = sb.Lines(built.path, layout="transformers")
    (batch,) = sb.Loader(data, sb.Padded(batch_size=4, tail="fill"), tensors="torch", workers=0)
    assert int((batch["labels"] != -100).sum()) == sum(map(len, tokenizer(texts)["input_ids"]))
    assert -1 <= batch["pixel_values"].min() < 0 < batch["pixel_values"].max() <= 1
    encoder = transformers.ViTConfig(
        image_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    decoder = transformers.TrOCRConfig(d_model=8, decoder_layers=1, decoder_attention_heads=1, decoder_ffn_dim=8)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = tokenizer.eos_token_id, tokenizer.pad_token_id
    assert torch.isfinite(transformers.VisionEncoderDecoderModel(config)(**batch).loss)
    with pytest.raises(ValueError, match="need labels in an alphabet"):
        sb.Lines(built.path, mask_prob=0.1)
