"""A build by a model's name that has nothing to do."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

import snugbatch as sb

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

SNAPSHOT = Path("cache/models--org--name/snapshots/0")


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """The names that transformers is asked for. It finds a tiny tokenizer in a cache of this test's own."""
    monkeypatch.chdir(tmp_path)
    SNAPSHOT.mkdir(parents=True)
    Path("data").mkdir()
    for name in ("train", "test"):
        Path(f"data/{name}.txt").write_text("low lower lowest\n")
    sb.Tokenizer.train("data", vocab_size=268, special=["<a>", "<b>"]).save(SNAPSHOT / "tokenizer.json")
    (SNAPSHOT / "tokenizer_config.json").write_text('{"eos_token": "<a>"}')
    asked = []

    def load(name, **_):
        asked.append(name)
        return transformers.PreTrainedTokenizerFast.from_pretrained(SNAPSHOT)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load)
    return asked


build = partial(sb.Tokens.build, "data", "store", tokenizer="org/name", eos=True)


@pytest.mark.parametrize("tokenizer", ["org/name", SNAPSHOT])
def test_a_rerun_loads_no_tokenizer_and_warns_as_before(loads, tokenizer):
    first = build(tokenizer=tokenizer)
    with pytest.warns(sb.DataWarning, match="left out 'test.txt'"):
        again = build(tokenizer=tokenizer, jobs=1)
    assert (again.built.unchanged, again.fingerprint, len(loads)) == (True, first.fingerprint, 1)

    (SNAPSHOT / "tokenizer.json").touch()
    assert [build(tokenizer=tokenizer).built.unchanged for _ in range(2)] == [True, True]
    assert len(loads) == 2


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda: (SNAPSHOT / "tokenizer_config.json").write_text('{"eos_token": "<b>"}'), {}),
        (lambda: (SNAPSHOT / "chat_template.jinja").write_text("{{ messages }}"), {}),
        (lambda: Path("data/train.txt").write_text("low lower slowly\n"), {}),
        (lambda: shutil.copy("data/train.txt", "data/more.txt"), {}),
        (lambda: build(eos=None, overwrite=True), {}),
        (lambda: None, {"eos": None}),
        (lambda: None, {"split": "all"}),
    ],
)
def test_any_change_is_still_noticed(loads, change, options):
    build()
    change()
    with pytest.raises(sb.DataError, match="holds an earlier store"):
        build(**options)
