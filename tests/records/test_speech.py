"""Augmented sound, and the layouts of speech corpora."""

import pickle
import runpy
import sys

import numpy as np
import pytest
import torch

import snugbatch as sb
from snugbatch import fields
from tests.integrations.examples import EXAMPLES
from tests.records.inputs import as_jsonl
from tests.records.test_audio import RATE, chirp, decoded, encoded

SPEEDS = (0.9, 1.0, 1.1)
CLIP = encoded(chirp(2))


def tone(seconds, hertz=1000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE)).astype(np.float32)


def noise(samples, seed):
    return samples + np.random.default_rng(seed).normal(0, 0.01, len(samples))


def clips_of(loader, name="audio"):
    return {
        index: row[:length]
        for batch in loader
        for index, row, length in zip(batch["indices"], batch[name], batch[f"{name}_lengths"], strict=True)
    }


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    records = [{"audio": encoded(tone(0.2 + n / 100)), "text": "a"} for n in range(31)]
    chosen = {"audio": fields.Audio(), "clean": fields.Audio("audio"), "labels": fields.Text("text", tokenizer="bytes")}
    return sb.Records.build(records, tmp_path_factory.mktemp("tones"), fields=chosen)


@pytest.mark.parametrize("mixed", [False, True])
def test_speed_is_drawn_before_planning_and_changes_length_and_pitch(tones, mixed):
    data = sb.Records(tones.path, speed=SPEEDS)
    data = sb.Mix([data.select(range(10)), data.select(range(10, 31))]) if mixed else data
    loader, epochs = sb.Loader(pickle.loads(pickle.dumps(data)), sb.Padded("1.5s", max_length="0.5s")), []
    for _ in range(2):
        batches = list(loader)
        assert all(batch["audio"].size <= 1.5 * RATE and batch["audio"].shape[1] <= RATE / 2 for batch in batches)
        assert all(np.array_equal(batch["audio"], batch["clean"]) for batch in batches)
        clips = clips_of(batches)
        epochs.append([round(tones.sizes()[index, 0] / len(clips[index]), 3) for index in range(31)])
        for index, speed in enumerate(epochs[-1]):
            expected = tone(1, 1000 * speed)[: len(clips[index])]
            assert np.abs(clips[index] - expected)[200:-200].max() < 1e-3
    assert set(epochs[0]) == set(SPEEDS) and epochs[0] != epochs[1]


def test_an_augmented_run_resumes_exactly_and_its_held_out_part_is_plain(tones):
    train, held_out = sb.Records(tones.path, speed=SPEEDS, transform=noise).split(5)
    first, second = (sb.Loader(train, sb.Padded("1s")) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert all(np.array_equal(one["audio"], other["audio"]) for one, other in zip(batches, second, strict=True))
    clips = clips_of(sb.Loader(held_out, sb.Padded("1s"), shuffle=False))
    assert len(clips) == 5 and all(np.array_equal(clip, held_out[index]["audio"]) for index, clip in clips.items())


def test_a_transform_gets_a_seed_for_each_sample_and_only_the_first_sound(tones):
    batches = list(sb.Loader(sb.Records(tones.path, transform=noise), sb.Padded("2s")))
    noisy, clean = clips_of(batches), clips_of(batches, "clean")
    assert all(np.array_equal(clean[index], tones[index]["audio"]) for index in range(31))
    assert all(0.009 < (noisy[index] - clean[index]).std() < 0.011 for index in range(31))
    assert len({noisy[index][0] for index in range(31)}) == 31


def test_a_transform_must_keep_the_length_and_speeds_are_checked(tones):
    with pytest.raises(ValueError, match="must return as many floats as it gets"):
        next(iter(sb.Loader(sb.Records(tones.path, transform=lambda samples, _: samples[1:]), sb.Padded("2s"))))
    for speed in ((), 0, (90, 110), "fast", True):
        with pytest.raises(ValueError, match="speed must list factors"):
            sb.Records(tones.path, speed=speed)


def test_the_ctc_example_resumes_on_the_same_batches_and_evaluates(tmp_path, monkeypatch, capsys):
    def run():
        return runpy.run_path(str(EXAMPLES / "speech_ctc.py"), run_name="__main__")

    def save_and_stop(*arguments, save=torch.save):
        save(*arguments)
        raise KeyboardInterrupt

    for number in range(30):
        (tmp_path / f"{number}.wav").write_bytes(encoded(tone(3 + number / 10)))
    manifest = as_jsonl(tmp_path / "clips.jsonl", [{"audio": f"{number}.wav", "text": "la"} for number in range(30)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["speech_ctc", str(manifest)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_and_stop)
        run()
    train = run()["train"]
    *steps, last = capsys.readouterr().out.splitlines()
    expected = [f"epoch 0, {len(batch['audio'])} clips" for batch in sb.Loader(train, sb.Padded("20s"))]
    assert len(expected) > 5 and [step.partition(":")[0] for step in steps] == expected
    assert last.startswith("held out: loss") and np.isfinite(float(last.split()[-1]))


def corpus(folder, files, inputs="corpus", extra=(), **options):
    for name, content in files.items():
        (path := folder / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    chosen = {"audio": fields.Audio(), **{key: fields.Value() for key in ("text", *extra)}}
    return sb.Records.build(folder / inputs, folder / "store", fields=chosen, **options)


@pytest.mark.parametrize("inputs", ["corpus", "corpus/metadata.csv"])
def test_ljspeech(tmp_path, inputs):
    table = 'LJ1|"Yes," in 1455|"Yes," in fourteen fifty-five\nLJ2|"So, it opens\n'
    files = {"metadata.csv": table, "README": "LJSpeech", **{f"wavs/LJ{n}.wav": CLIP for n in (1, 2, 3)}}
    with pytest.warns(sb.DataWarning, match=r"no row for 1 file .*LJ3\.wav"):
        data = corpus(tmp_path, files, inputs, ["raw_text"])
    assert [sample["text"] for sample in data] == ['"Yes," in fourteen fifty-five', '"So, it opens']
    assert data[0]["raw_text"] == '"Yes," in 1455' and np.array_equal(data[1]["audio"], decoded(CLIP))


def test_librispeech_is_read_one_split_at_a_time(tmp_path):
    files = {"SPEAKERS.TXT": "19 | F"}
    for start in ("train-clean-100/19/198/19-198", "train-clean-100/26/495/26-495", "dev-clean/84/1/84-1"):
        files[f"{start}.trans.txt"] = f"{start.rpartition('/')[2]}-0000 CHAPTER ONE\n"
        files[f"{start}-0000.flac"] = encoded(chirp(0.1), "flac")
    with pytest.warns(sb.DataWarning, match="left out 'dev-clean'"):
        assert len(corpus(tmp_path, files)) == 2
    assert len(corpus(tmp_path, {}, split="dev-clean", overwrite=True)) == 1
    with pytest.warns(sb.DataWarning, match="no line is about 1 clip, such as '19-198-0001.flac'"):
        data = corpus(
            tmp_path,
            {"train-clean-100/19/198/19-198-0001.flac": b""},
            "corpus/train-clean-100",
            ["speaker"],
            overwrite=True,
        )
    assert [(own["speaker"], own["text"], len(own["audio"])) for own in data] == [
        (speaker, "CHAPTER ONE", 1600) for speaker in ("19", "26")
    ]


def test_kaldi_with_and_without_segments(tmp_path):
    files = {"wav.scp": "r corpus/a b.wav\n", "a b.wav": CLIP, "text": "r all of it\n", "notes.txt": "kept by hand"}
    [sample] = corpus(tmp_path, files, root=tmp_path)
    assert sample["text"] == "all of it" and np.array_equal(sample["audio"], decoded(CLIP))
    files = {"segments": "a r 0.5 1.0\nb r 1.5 -1\n", "text": "b two\na one\n", "utt2spk": "a x\nb y\n"}
    data = corpus(tmp_path, files, extra=["speaker"], root=tmp_path, overwrite=True)
    assert [(sample["text"], sample["speaker"]) for sample in data] == [("one", "x"), ("two", "y")]
    assert np.array_equal([sample["audio"] for sample in data], decoded(CLIP).reshape(4, -1)[[1, 3]])
    with pytest.raises(sb.DataError, match="text: this input changed"):
        corpus(tmp_path, {"text": "b three\na one\n"}, extra=["speaker"], root=tmp_path)


def test_each_fault_of_a_kaldi_folder_is_named_at_its_line(tmp_path):
    files = {
        "wav.scp": "r a.wav\np sox a.wav -t wav - |\nr b.wav\n",
        "a.wav": CLIP,
        "text": "a 1\nb 2\nc 3\nd 4\nz 5\n",
    }
    with pytest.raises(sb.DataError) as caught:
        corpus(tmp_path, files | {"segments": "a r 0 1\nb p 0 1\nc q 0 1\nd r 0\ne r 0 1\n"})
    found = {(own.file.rpartition("/")[2], own.line): own.message for own in caught.value.problems}
    expected = {
        ("wav.scp", 3): "'r' is on line 1 too",
        ("segments", 2): "is a command, and a build runs none",
        ("segments", 3): "wav.scp lacks 'q'",
        ("segments", 4): "is not a recording's ID, a start and an end",
        ("segments", 5): "the field 'text' is missing",
        ("text", 5): "segments lacks 'z'",
    }
    assert found.keys() == expected.keys() and all(text in found[place] for place, text in expected.items())
