"""Work that has no peer, beside the least that it could take: builds, exports, splits and mixtures."""

import json
import lzma
import os
import tempfile
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from huggingface_hub import hf_hub_download

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch
from benchmarks.streams import PACKED, drain, lengths_of, store_of
from benchmarks.tokens import instruction_ids, peak_megabytes
from snugbatch import fields
from snugbatch.core.digests import digest_bytes
from snugbatch.tokenizing.tokenizers import open_tokenizer

_ROUNDS = 5


def _gpt2() -> str:
    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


def _add(table: Table, name: str, ours: Callable[[], Any], floor_name: str, floor: Callable[[], Any]) -> None:
    seconds = race({"ours": ours, "floor": floor}, rounds=_ROUNDS)
    table.add(name, f"{seconds['ours']:.3f}", floor_name, f"{seconds['ours'] / seconds['floor']:.1f}")


def _copy_with_arrow(file: Path) -> None:
    rows, sink = pq.read_table(file, use_threads=False).combine_chunks(), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_table(rows)
    digest_bytes(content := sink.getvalue())
    with tempfile.TemporaryFile(dir=file.parent) as copy:
        copy.write(content)
        os.fsync(copy.fileno())


def column_builds() -> Table:
    warnings.simplefilter("ignore", sb.DataWarning)
    table, random = Table(["build from", "seconds", "beside", "times as long"]), np.random.default_rng(0)
    with scratch(2) as folder:

        def build(kind: Any, inputs: Any, **options: Any) -> Any:
            return kind.build(inputs, tempfile.mkdtemp(dir=folder), jobs=1, **options)

        names = [f"speaker {number % 5000}" for number in range(1_000_000)]
        values = pa.table({"id": np.arange(len(names)), "score": random.random(len(names)), "name": names})
        floats = pa.array(random.random(100_000 * 256, np.float32))
        arrays = pa.table({"vector": pa.ListArray.from_arrays(np.arange(100_001) * 256, floats)})
        for name, rows, field in [("three `Value`s", values, fields.Value), ("an `Array`", arrays, fields.Array)]:
            pq.write_table(rows, file := folder / "rows.parquet")
            ours = partial(build, sb.Records, file, fields={column: field() for column in rows.column_names})
            last = {key: np.asarray(value).tolist() for key, value in ours()[-1].items()}
            agree([last] == rows[-1:].to_pylist(), name)
            _add(table, f"Parquet, {name}", ours, "Arrow reads, hashes and writes", partial(_copy_with_arrow, file))

        texts = list(filter(str.strip, lzma.decompress(data("text/en.txt.xz").read_bytes()).decode().split("\n")))
        step, ids = len(texts) // 3000, [row.tolist() for row in instruction_ids(1)]
        documents = ["\n".join(texts[number * step : (number + 1) * step]) for number in range(3000)]
        (folder / "files").mkdir()
        for number, document in enumerate(documents):
            (folder / f"files/{number:04}.txt").write_text(document, "utf-8")
        gpt2 = {"tokenizer": sb.Tokenizer.load(_gpt2())}
        for name, inputs, columns, options in [
            ("a pandas frame of texts", pd.DataFrame({"text": texts}), {"text": texts}, gpt2),
            ("a list of texts", texts, {"text": texts}, gpt2),
            ("a list of ids", ids, {"tokens": ids}, {}),
            ("3,000 small text files", folder / "files", {"text": documents}, {**gpt2, "document": "file"}),
        ]:
            ours, floor = (partial(build, sb.Tokens, given, **options) for given in (inputs, pa.table(columns)))
            agree(ours().fingerprint == floor().fingerprint, name)
            _add(table, name, ours, "one Arrow table", floor)
    return table


def dialogue_memory() -> Table:
    records = json.loads(data("dialogues/alpaca_en_demo.json").read_text("utf-8"))
    table = Table(["dialogues", "input, MB", "a job's peak, MB"])
    with scratch(1) as folder:
        with (file := folder / "chats.jsonl").open("w") as lines:
            for number in range(100_000):
                record = records[number % len(records)]
                turns = {"user": f"{number}. {record['instruction']}", "assistant": record["output"][:80]}
                print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}), file=lines)
        template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|endoftext|>{% endfor %}"
        template += "{% if add_generation_prompt %}assistant: {% endif %}"
        peak = peak_megabytes(file, folder / "store", tokenizer=_gpt2(), chat_template=template)
        table.add("100,000 of two short turns", f"{file.stat().st_size / 1e6:.0f}", f"{peak:.0f}")
    return table


def splits() -> Table:
    table = Table(["10 million samples", "seconds", "beside", "times as long"])
    with scratch(1) as folder:
        rows = pa.table({"id": np.arange(10_000_000)})
        path = sb.Records.build(rows, folder, fields={"id": fields.Value()}, jobs=1).path
        keys, whole = np.random.default_rng(0).integers(0, 2**64, len(rows), np.uint64), sb.Records(path)
        train, held_out = whole.split(0.05)
        agree(not len(held_out.overlap(train)) and len(held_out.overlap(whole)) == len(held_out), "the overlaps")
        for name, ours in {
            "`split`": lambda: sb.Records(path).split(0.05),
            "`overlap` of its two parts": lambda: held_out.overlap(train),
        }.items():
            _add(table, name, ours, "`np.sort` of as many keys", partial(np.sort, keys))
    return table


def _write(path: Path, contents: Iterable[Any]) -> None:
    with path.open("wb") as file:
        file.writelines(contents)
        file.flush()
        os.fsync(file.fileno())


def exports() -> Table:
    table = Table(["200,000 samples, 30 million ids", "seconds", "beside", "times as long"])
    with scratch(1) as folder:
        store = store_of(folder / "store", np.array_split(lengths_of(200_000, 4.5), 4))
        shards, copy = [shard.lists("tokens.tokens") for shard in store._table.shards], folder / "copy"

        def write_ids() -> None:
            _write(copy, (shard.values for shard in shards))

        def write_lines() -> None:
            options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
            _write(copy, (orjson.dumps({"tokens": ids}, option=options) for shard in shards for ids in shard))

        for name, format, out, floor_name, floor in [
            ("for Megatron", "megatron", folder / "out.bin", "a copy of the ids", write_ids),
            ("as JSON Lines", "jsonl", folder / "out.jsonl", "orjson", write_lines),
        ]:
            _add(
                table, f"`export` {name}", partial(store.export, out, format=format, overwrite=True), floor_name, floor
            )
            written = out.read_bytes().replace(b" ", b"") if format == "jsonl" else out.read_bytes()
            agree(written == copy.read_bytes(), name)
    return table


def mixtures() -> Table:
    warnings.simplefilter("ignore", sb.DataWarning)
    table = Table(["`Packed(2048, rows=8)`", "seconds", "beside", "times as long"])
    with scratch(1) as folder:
        lengths = [lengths_of(100_000, 5, seed) for seed in range(2)]
        whole = store_of(folder / "whole", lengths, repeated=50).path
        parts = [store_of(folder / f"part{number}", [own], repeated=50).path for number, own in enumerate(lengths)]

        def first_batch(data: Any) -> None:
            next(iter(sb.Loader(data, PACKED, workers=0)))

        _add(
            table,
            "a weighted `Mix` of 10 million samples, to its first batch",
            lambda: first_batch(sb.Mix(map(sb.Tokens, parts), [0.7, 0.3])),
            "one store of as many",
            lambda: first_batch(sb.Tokens(whole)),
        )

        sources = {"web": sb.Tokens(parts[0]), "tiny": store_of(folder / "tiny", [lengths_of(50, 5)])}

        def stream(**weights: float) -> None:
            drain(sb.Stream(sources, [sb.Phase(2000, PACKED, weights=weights)], workers=0))

        for share in (0.01, 0.1, 0.5):
            name = f"2,000 updates of a `Stream` that has {share:.0%} from a source of 50 samples"
            _add(table, name, partial(stream, web=1 - share, tiny=share), "one store", partial(stream, web=1))
    return table


def tokenizer_calls() -> Table:
    warnings.simplefilter("ignore", sb.DataWarning)
    table = Table(["GPT-2's tokenizer", "seconds", "beside", "times as long"])
    file, text = _gpt2(), "Twelve ids are about as many as a short answer has."
    ours, theirs = sb.Tokenizer.load(file), tokenizers.Tokenizer.from_file(file)
    ids = theirs.encode(text).ids
    agree(ours.encode(text).tolist() == ids and ours.decode(ids) == theirs.decode(ids), "the ids or their text")
    rows = [ids] * 50_000
    name = f"`decode` of {len(ids)} ids, {len(rows):,} times"
    _add(table, name, lambda: drain(map(ours.decode, rows)), "tokenizers", lambda: drain(map(theirs.decode, rows)))
    for name, opening in {
        "`Tokenizer.load`": partial(sb.Tokenizer.load, file),
        "opening its file for a build, with its digest": lambda: open_tokenizer(file)[0].digest,
        "the same from tokenizers' object": lambda: open_tokenizer(theirs)[0].digest,
    }.items():
        _add(table, name, opening, "tokenizers' `from_file`", partial(tokenizers.Tokenizer.from_file, file))
    with scratch(1) as folder:
        theirs.normalizer = tokenizers.normalizers.NFC()
        theirs.save(str(folder / "nfc.json"))
        english = unicodedata.normalize("NFC", lzma.decompress(data("text/en.txt.xz").read_bytes()).decode())
        (folder / "en.txt").write_text(english * round(100e6 / len(english)), "utf-8")

        def build(tokenizer: Any) -> Any:
            return sb.Tokens.build(folder / "en.txt", tempfile.mkdtemp(dir=folder), tokenizer=tokenizer, jobs=1)

        with_nfc, without = partial(build, folder / "nfc.json"), partial(build, file)
        agree(np.array_equal(with_nfc().sizes(), without().sizes()), "the lengths")
        _add(table, "a build of 100 MB, with an NFC normalizer added", with_nfc, "without", without)
    return table


if __name__ == "__main__":
    run(
        {
            "column-builds": column_builds,
            "dialogue-memory": dialogue_memory,
            "splits": splits,
            "exports": exports,
            "mixtures": mixtures,
            "tokenizer-calls": tokenizer_calls,
        }
    )
