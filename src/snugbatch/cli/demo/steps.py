"""What the demo does. It prints the bodies of these functions, so what it shows is what it ran.

They are written as a newcomer's script would be, in public names only.
"""

from pathlib import Path

import snugbatch as sb


def tokens(folder: Path) -> sb.Loader:
    """Tokens: train a tokenizer, then pack prompts with their completions into rows"""
    tokenizer = sb.Tokenizer.train(folder / "inputs/stories.txt", vocab_size=400, special=["<|endoftext|>"])
    tokenizer.save(folder / "stores/tokenizer.json")
    data = sb.Tokens.build(folder / "inputs/stories.jsonl", folder / "stores/tokens", tokenizer=tokenizer)
    return sb.Loader(data, sb.Packed(512, rows=4))


def pairs(folder: Path) -> sb.Loader:
    """Pairs: translations, under a token budget for each side"""
    data = sb.Pairs.build(folder / "inputs/train.en", folder / "inputs/train.es", folder / "stores/pairs")
    return sb.Loader(data, sb.Padded(512))


def photos(folder: Path) -> sb.Loader:
    """Photos: captioned, in buckets that suit their shapes"""
    data = sb.Images.build(folder / "inputs/photos", folder / "stores/photos")
    return sb.Loader(data, sb.AspectBuckets(256, batch_size=6, multiple_of=32))


def lines(folder: Path) -> sb.Loader:
    """OCR lines: images with their labels, batched by width"""
    data = sb.Lines.build(folder / "inputs/lines.tsv", folder / "stores/lines")
    return sb.Loader(data, sb.Padded(batch_size=8))


def records(folder: Path) -> sb.Loader:
    """Records: any fields, here a text and its rating"""
    tokenizer = folder / "stores/tokenizer.json"
    fields = {"text": sb.fields.Text(tokenizer=tokenizer), "stars": sb.fields.Value()}
    data = sb.Records.build(folder / "inputs/reviews.jsonl", folder / "stores/records", fields=fields)
    return sb.Loader(data, sb.Padded(1024))


def stream(folder: Path) -> sb.Stream:
    """A stream: a run counted in updates, whose mixture changes on the way"""
    stories = sb.Tokens(folder / "stores/tokens")
    sources = {"short": stories.select(stories.sizes() < 100), "long": stories.select(stories.sizes() >= 100)}
    early = sb.Phase(12, sb.Packed(512, rows=4), weights={"short": 0.8, "long": 0.2})
    late = sb.Phase(8, sb.Packed(1024, rows=2), weights={"short": 0.2, "long": 0.8})
    return sb.Stream(sources, [early, late])


ALL = (tokens, pairs, photos, lines, records, stream)
