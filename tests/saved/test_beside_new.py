"""A saved store beside today's builds: it mixes with them, and the call that made it leaves it alone."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from tests.saved import digests, inputs
from tests.saved.archives import RELEASES, saved_runs
from tests.saved.builds import BUILDS, build_anew
from tests.saved.runs import STORES, store, usual_strategy

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

NEW = Path("../new")


def each_store(names):
    cases = [(release, name) for release in RELEASES for name in names if name in saved_runs(release)]
    return pytest.mark.parametrize(("release", "name"), cases)


def all_samples(data):
    return digests.digests(data[index] for index in range(len(data)))


def files_of(name):
    """All but the two that say where the inputs are."""
    files = (file for file in (STORES / name).iterdir() if file.name not in ("sources.json", "problems.jsonl"))
    return {file.name: file.read_bytes() for file in files}


@each_store([name for name in BUILDS if name != "empty"])
def test_a_new_build_has_the_same_samples_and_mixes_with_the_old(release, name, in_place, tmp_path):
    old, new = store(name), build_anew(name, tmp_path / "new")
    digests.assert_same(all_samples(new), all_samples(old))

    def batches(*parts):
        return digests.digests(sb.Loader(sb.Mix(parts), usual_strategy(name), shuffle=False, workers=0))

    expected = batches(old, old)
    digests.assert_same(batches(old, new), expected)
    digests.assert_same(batches(new, old), expected)


@each_store(["ids", "ids-masked", "text", "text-bytes", "text-wordpiece", "chats", "vision-qwen2_vl"])
def test_a_stream_takes_old_and_new_tokens(release, name, in_place, tmp_path):
    BUILDS[name](tmp_path / "new")
    old, new = (sb.Tokens(path, extras=["source_ids"]) for path in (STORES / name, tmp_path / "new"))
    phase = sb.Phase(2 * len(old), sb.Padded(batch_size=4), weights={"old": 1, "new": 1})
    delivered = set()
    for batch in sb.Stream({"old": old, "new": new}, [phase], workers=0):
        for ids, sources, mask in zip(batch["input_ids"], batch["source_ids"], batch["attention_mask"], strict=True):
            delivered.add((sources[0], *ids[mask == 1]))
    assert delivered == {(source, *old[index]["tokens"]) for source in (0, 1) for index in range(len(old))}


@pytest.mark.parametrize("overwrite", [False, True])
@each_store(BUILDS)
def test_the_call_that_made_a_store_only_opens_it(release, name, overwrite, moved):
    before, saved = files_of(name), saved_runs(release)[name]
    with warnings.catch_warnings(record=True, action="always") as caught:
        data = BUILDS[name](STORES / name, overwrite=overwrite)

    assert data.built.unchanged
    assert data.fingerprint == saved["facts"]["fingerprint"]
    assert files_of(name) == before
    digests.assert_same(digests.samples(data), saved["samples"])
    assert [each.category for each in caught if "new folder" in str(each.message)] == [sb.DataWarning]


def replace(file, old, new):
    content = Path(file).read_bytes()
    assert old in content
    Path(file).write_bytes(content.replace(old, new, 1))


def negate(file):
    np.save(file, -np.load(file))


#: Each changes a store's input. Most keep the file's size, and some change only a file that the input names.
EDITS = {
    "text": lambda: replace("text.txt", b"rain", b"snow"),
    "text-list": lambda: replace("train.src", b"rain", b"snow"),
    "text-files": lambda: replace("text.csv", b"rain", b"snow"),
    "ids-small-files": lambda: inputs.write("small/more.jsonl", "[1, 2]\n"),
    "preferences": lambda: replace("preferences.jsonl", b" not ", b" nor "),
    "pairs-bpe": lambda: replace("train.tgt", b"rain", b"snow"),
    "pairs-vocab": lambda: replace("vocab.txt", b"rain\nsnow", b"snow\nrain"),
    "pairs-npy": lambda: negate("frames/3.npy"),
    "lines": lambda: inputs.write("ocr/img/3.png", inputs.picture(27, 4, 99)),
    "photos": lambda: replace("photos/large.txt", b"rain", b"snow"),
    "photos-quick": lambda: inputs.write("photos/added.png", inputs.picture(9, 9, 99)),
    "photos-masked": lambda: inputs.write("masked/1-masklabel.png", inputs.picture(10, 13, 99, mode="L")),
    "vision-llava": lambda: inputs.write("masked/1.png", inputs.picture(10, 13, 99)),
    "records-arrays": lambda: negate("frames/3.npy"),
    "records-speech": lambda: Path("clips/1.wav").write_bytes(Path("clips/2.wav").read_bytes()),
}
OPTIONS = [
    ("ids", {"eos": 298}),
    ("text", {"eos": False}),
    ("text", {"tokenizer": "bytes"}),
    ("text-kept", {"keep": ["label"]}),
    ("chats", {"chat_template": "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"}),
    ("preferences", {"keep": None, "ignore": ["margin"]}),
    ("pairs-vocab", {"target_vocab": ["sun", "low"]}),
    ("pairs-npy", {"feature_dtype": "float32"}),
    ("lines", {"height": 8}),
    ("lines", {"max_width": None}),
    ("photos-kohya", {"folders": None}),
    ("records-speech", {"fields": {"speaker": sb.fields.Value()}, "ignore": ["audio", "image", "weight"]}),
    ("cache-latents", {"flip": 0.0}),
    ("cache-padded", {"samples": [0, 1, 2]}),
    ("cache-padded", {"version": "2"}),
]


def assert_needs_overwrite(release, name, **options):
    before, saved = files_of(name), saved_runs(release)[name]
    with pytest.raises(ValueError, match="overwrite"):
        BUILDS[name](STORES / name, **options)
    assert before.items() <= files_of(name).items()
    assert store(name).fingerprint == saved["facts"]["fingerprint"]

    rebuilt, fresh = build_anew(name, STORES / name, overwrite=True, **options), build_anew(name, NEW, **options)
    assert not rebuilt.built.unchanged
    assert rebuilt.fingerprint == fresh.fingerprint != saved["facts"]["fingerprint"]
    assert all_samples(rebuilt) == all_samples(fresh)


@each_store(["records-arrays"])
def test_an_unread_key_is_refused_once_the_old_store_is_to_be_replaced(release, name, moved):
    EDITS[name]()
    with pytest.raises(sb.DataError, match="nothing reads 'audio' in 6 records"):
        BUILDS[name](STORES / name, overwrite=True, skip_bad=True)
    assert store(name).fingerprint == saved_runs(release)[name]["facts"]["fingerprint"]


@each_store(EDITS)
def test_a_changed_input_needs_overwrite(release, name, moved):
    EDITS[name]()
    assert_needs_overwrite(release, name)


@pytest.mark.parametrize(
    ("release", "name", "options"),
    [
        pytest.param(release, name, options, id="-".join([release, name, *options]))
        for release in RELEASES
        for name, options in OPTIONS
        if name in saved_runs(release)
    ],
)
def test_a_changed_option_needs_overwrite(release, name, options, moved):
    assert_needs_overwrite(release, name, **options)
