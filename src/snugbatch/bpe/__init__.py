"""The BPE tokenizer."""
