"""Generated damage to loader states, tokenizer files and lines of token ids."""

import json
import re
from contextlib import suppress

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.inputs.token_scanner import lift_arrays
from snugbatch.loading import state as states
from tests.resilience.damage import ODD_NUMBERS, ODD_VALUES, edited, mangled, try_seeds

TEXT = "the cat sat on the mat, and then the other cat sat. నమస్తే నమస్తే 12 123"
PROBE = f"{TEXT} <eos> unseen ß 😀\n"
PLACEHOLDER = re.compile(rb"\[(?=[ \d]{9}\]) {6,}(\d+)\]")


def loader_of(data, strategy, **options):
    return sb.Loader(data, strategy, workers=0, **options)


@pytest.mark.parametrize("strategy", [sb.Packed(16, overlong="split"), sb.Padded(64)], ids=["packed", "padded"])
def test_a_damaged_state_is_refused_or_resumes_rightly(tokens, strategy):
    data = sb.open_store(tokens.old.store)
    state = None
    for world_size in (2, 1):  # for a state of two stretches
        loader = loader_of(data, strategy, world_size=world_size, rank=0)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        state = loader.state_dict()

    def rest(state):
        loader = loader_of(data, strategy)
        loader.load_state_dict(state)
        return [batch["input_ids"].tolist() for batch in loader]

    expected = rest(state)

    def trial(rng):
        damaged = edited(state, rng)
        with suppress(sb.DataError):
            assert rest(damaged) == expected
        # With a checksum to match it is another state, which may be a sound one.
        damaged["checksum"] = states._checksum({key: value for key, value in damaged.items() if key != "checksum"})
        with suppress(ValueError):
            assert all(np.size(ids) <= 64 for ids in rest(damaged))

    try_seeds(trial, quick=150)


def write_tokenizer(name, path):
    if name == "subword-nmt":
        path.write_text("#version: 0.2\nt h\nth e</w>\na t</w>\nc at</w>\ns at</w>\nన మ\n", "utf-8")
    elif name == "merges_vocab":
        merges = {repr((b" ", "న".encode())): 256, repr((256, "మ".encode())): 257, repr((257, 256)): 258}
        characters = {repr("న".encode()): 0x28, repr("మ".encode()): 0x2E, repr(b" "): 255}
        path.write_text(json.dumps({"merges": merges, "vocab": merges | characters}))
    else:
        unit, size = ("char", 300) if name == "characters" else ("byte", 280)
        tokenizer = sb.Tokenizer.train(texts=[TEXT], vocab_size=size, unit=unit, special=["<eos>"])
        tokenizer.save(path, format="tiktoken" if name == "tiktoken" else "huggingface")
    return path.read_bytes()


def their_ids(path):
    """What the format's own library makes of the probe, if it takes the file."""
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_file(str(path)).encode(PROBE).ids
    except BaseException as error:  # Its panics are no `Exception`.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
    return None


@pytest.mark.filterwarnings("ignore:the tokenizer has no token")
@pytest.mark.parametrize("name", ["characters", "bytes", "tiktoken", "subword-nmt", "merges_vocab"])
def test_a_damaged_tokenizer_is_refused_or_works(name, tmp_path):
    path = tmp_path / ("t.tiktoken" if name == "tiktoken" else "t")
    sound = write_tokenizer(name, path)
    sb.Tokenizer.load(path)

    def trial(rng):
        as_json = sound.startswith(b"{") and rng.random() < 0.8
        path.write_bytes(json.dumps(edited(json.loads(sound), rng)).encode() if as_json else mangled(sound, rng))
        try:
            tokenizer = sb.Tokenizer.load(path)
        except sb.DataError as error:
            assert str(path) in str(error)
            return
        ids = tokenizer.encode(PROBE, allow_special=True).tolist()
        assert tokenizer.decode(tokenizer.encode(PROBE, allow_special=True, dropout=0.3)) == tokenizer.decode(ids)
        assert sb.Tokenizer.from_json(tokenizer.to_json()).encode(PROBE, allow_special=True).tolist() == ids
        if name in ("characters", "bytes"):
            assert their_ids(path) in (None, ids)

    try_seeds(trial, quick=60)


def test_a_blank_line_before_the_header_of_codes_changes_nothing(tmp_path):
    (tmp_path / "shifted").write_bytes(b"\n" + write_tokenizer("subword-nmt", tmp_path / "sound"))
    sound, shifted = (sb.Tokenizer.load(tmp_path / name).encode(PROBE).tolist() for name in ("sound", "shifted"))
    assert shifted == sound


def generated_line(rng):
    digits = rng.randint(1, 10)
    ids = [rng.randrange(10 ** rng.randint(1, digits)) for _ in range(rng.choice([0, 1, 2, 5, 30]))]
    if ids and rng.random() < 0.3:
        ids[rng.randrange(len(ids))] = rng.choice([-ids[0], rng.choice(ODD_NUMBERS), rng.choice(ODD_VALUES)])
    fields = {
        "labels": [rng.choice([-100, id_, id_]) for id_ in ids],
        "attention_mask": [int(rng.random() < 0.99) for _ in ids],
        **dict.fromkeys(["tokens", "input_ids", "Tokens", "loss_mask", "ids"], ids),
        **dict.fromkeys(["text", "prompt", "messages", "id"], rng.choice(ODD_VALUES)),
    }
    names = [rng.choice(["tokens", "input_ids"]), *rng.sample(list(fields), rng.choice([0, 0, 1, 2]))]
    rng.shuffle(names)
    record = ids if rng.random() < 0.2 else {name: fields[name] for name in names}
    line = json.dumps(record, separators=rng.choice([(", ", ": "), (",", ":"), (" ,\t", " : ")])).encode()
    return mangled(line, rng).decode(errors="replace").encode() if rng.random() < 0.5 else line


def test_whatever_the_token_scanner_accepts_the_parser_reads_alike():
    accepted = []

    def trial(rng):
        # End to end, so that reading past a line would meet the next one.
        lines = [generated_line(rng) for _ in range(50)]
        data, edges = np.frombuffer(b"".join(lines), np.uint8), np.cumsum([0, *map(len, lines)])
        skeletons, arrays = lift_arrays(data, edges[:-1], edges[1:])
        accepted.append(len(arrays) / len(lines))

        def filled(placeholder):
            return json.dumps(arrays[int(placeholder[1])].tolist()).encode()

        for line, skeleton in zip(lines, skeletons, strict=True):
            assert parsed(PLACEHOLDER.sub(filled, bytes(skeleton))) == parsed(line), line

    try_seeds(trial, quick=60)
    assert np.mean(accepted) > 0.3


def parsed(line):
    with suppress(ValueError):
        return repr(json.loads(line.decode()))
    return None
