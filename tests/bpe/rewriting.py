"""Tokenizers of the structure of Qwen's, Llama 2's, Mistral's and Gemma's, made with Hugging Face's library."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(texts, vocab_size, *, nfc=True, prefix=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC() if nfc else None, decoders.ByteLevel()
    steps = [] if prefix else [pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated")]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=prefix))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return _with_added(tokenizer)


def sentencepiece(texts, vocab_size, *, stages="llama", across_spaces=False):
    """`stages` is "llama", "gemma", or a Metaspace's (prepend_scheme, split)."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(split=not across_spaces)
    special = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=special, show_progress=False)
    )
    learnt = json.loads(learner.to_str())["model"]
    vocab, merges = learnt["vocab"], list(map(tuple, learnt["merges"]))
    if "▁▁" not in vocab:
        vocab["▁▁"] = len(vocab)
        merges.append(("▁", "▁"))
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if stages == "llama":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif stages == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=stages[0], split=stages[1])
    strips = stages != "gemma" and stages[0] != "never"
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)
    return _with_added(tokenizer)


def _with_added(tokenizer):
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=False), AddedToken("</s>", normalized=True)])
    tokenizer.add_tokens([AddedToken("<t>", normalized=False, rstrip=True), AddedToken("<u>", normalized=True)])
    return tokenizer
