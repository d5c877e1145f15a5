"""Slow, plain versions of the token kernels. A sample here is a list of (id, is trained on)."""

import json

import numpy as np

import snugbatch as sb

IGNORED = -100


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def as_records(samples):
    return [{"input_ids": [t for t, _ in s], "labels": [t if on else IGNORED for t, on in s]} for s in samples]


def samples_of(data):
    found = []
    for sample in data:
        trained = sample.get("loss_mask", np.ones(len(sample["tokens"]), bool))
        found.append(list(zip(sample["tokens"].tolist(), trained.tolist(), strict=True)))
    return found


def ids_of(data):
    return [sample["tokens"].tolist() for sample in data]


def pieces(samples, batch, eos=None):
    """Each entry's tokens."""
    found = []
    for entry, index in enumerate(batch.indices):
        start = 0 if batch.starts is None else batch.starts[entry]
        piece = samples[index][start : start + batch.lengths.reshape(-1)[entry]]
        if batch.truncated[entry] and samples[index][-1][0] == eos:
            piece = [*piece[:-1], (eos, False)]
        found.append(piece)
    return found


def labels_of(piece, filler):
    return [token if trained and place and not filler else IGNORED for place, (token, trained) in enumerate(piece)]


def count_targets(samples, batch, eos=None):
    entries = zip(pieces(samples, batch, eos), batch.filler, strict=True)
    return sum(label != IGNORED for piece, filler in entries for label in labels_of(piece, filler))


def collate(samples, batch, pad_id, eos=None):
    packed = isinstance(batch.strategy, sb.Packed)
    width, entries = batch.shape[-1], pieces(samples, batch, eos)
    row_offsets = batch.row_offsets if packed else range(len(entries) + 1)
    rows = {"input_ids": [], "labels": [], "position_ids": [], "attention_mask": [], "segment_ids": []}
    bounds = [0]
    for first, stop in zip(row_offsets, row_offsets[1:], strict=False):  # noqa: RUF007
        row = {key: [] for key in rows}
        for entry in range(first, stop):
            piece = entries[entry]
            row["input_ids"] += [token for token, _ in piece]
            row["labels"] += labels_of(piece, batch.filler[entry])
            row["position_ids"] += range(len(piece))
            row["attention_mask"] += [1] * len(piece)
            row["segment_ids"] += [entry - first + 1] * len(piece)
            bounds.append(bounds[-1] + len(piece))
        while room := width - len(row["labels"]):
            length = min(room, (packed and batch.strategy.max_length) or room)
            for key, value in {"input_ids": pad_id, "labels": IGNORED, "attention_mask": 0, "segment_ids": 0}.items():
                row[key] += [value] * length
            row["position_ids"] += range(length)
            bounds.append(bounds[-1] + length)
        for key in rows:
            rows[key].append(row[key])
    targets = sum(count_targets(samples, other, eos) for other in batch.update)
    collated = {**rows, "num_items_in_batch": max(targets, 1) / batch.world_size}
    if not packed:
        del collated["position_ids"]
        return collated
    del collated["attention_mask"]
    longest = int(np.diff(bounds).max())
    lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    return {**collated, **lengths, "use_cache": False}


def plain(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}
