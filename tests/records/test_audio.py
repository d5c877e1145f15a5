import io
import json
import pickle
import struct

import numpy as np
import pytest
import soundfile

import snugbatch as sb
from snugbatch import fields
from tests.hub import tokenizer_folder
from tests.records.inputs import as_csv, as_jsonl, as_parquet, as_tar, saved

RATE = 16_000
FORMATS = {"wav": ("WAV", "PCM_16"), "flac": ("FLAC", None), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS")}
FORMATS |= {"mp3": ("MP3", None)}


def chirp(seconds, rate=RATE):
    """No two stretches of it are alike."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 30 * time) * time)).astype(np.float32)


def encoded(samples, kind="wav", rate=RATE, **options):
    format, subtype = FORMATS[kind]
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": format, "subtype": subtype, **options})
    return file.getvalue()


def decoded(content):
    return soundfile.read(io.BytesIO(content), dtype="float32")[0]


def build(folder, records, files=None, **options):
    for name, content in (files or {}).items():
        (folder / name).write_bytes(content)
    manifest = as_jsonl(folder / "manifest.jsonl", records) if files else records
    return sb.Records.build(manifest, folder / "store", fields={"audio": fields.Audio()}, **options)


def faults(*arguments):
    with pytest.raises(sb.DataError) as caught:
        build(*arguments)
    return {problem.line: problem.message for problem in caught.value.problems}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    records = [{"audio": encoded(chirp(0.1 * n)), "text": "a" * n} for n in range(1, 21)]
    chosen = {"audio": fields.Audio(), "labels": fields.Text("text", tokenizer="bytes")}
    return sb.Records.build(records, tmp_path_factory.mktemp("speech"), fields=chosen)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_and_each_stretch_of_it_give_the_decoders_own_samples(kind, tmp_path):
    whole = decoded(content := encoded(chirp(20), kind))
    stretches = [{"offset": offset, "duration": 0.25} for offset in (0, 0.5, 17.125, 19.5, 19.75)]
    records = [{"audio_filepath": "a.raw", **each} for each in [{"duration": 19.96}, {"offset": 19}, *stretches]]
    data = build(tmp_path, records, {"a.raw": content})
    expected = [whole, whole[19 * RATE :], *(whole[round(each["offset"] * RATE) :][:4000] for each in stretches)]
    for sample, samples in zip(data, expected, strict=True):
        assert sample["audio"].dtype == np.float32
        np.testing.assert_allclose(sample["audio"], samples, rtol=0, atol=1e-6 * (kind == "mp3"))
    assert not data.problems and not data.summary().get("unused_fields")


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (48_000, 6)])
def test_any_rate_and_channels_become_mono_at_the_training_rate(rate, channels, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    data = build(tmp_path, [{"audio": encoded(np.outer(chirp(1, rate), gains), rate=rate)}])
    assert np.abs(data[0]["audio"] - chirp(1))[200:-200].max() < 1e-3
    assert data.summary()["audio_made_from"] == {f"{rate} Hz {f'{channels} channels' if channels > 1 else 'mono'}": 1}


def test_sixteen_bits_are_kept_in_two_bytes_and_nothing_else_is_rounded_or_clipped(tmp_path):
    levels = np.arange(-(2**15), 2**15).astype(np.int16)
    data = build(tmp_path / "a", [{"audio": encoded(levels)}])
    assert (data[0]["audio"] * 2**15 == levels).all() and data.summary()["bytes"] < 2.1 * len(levels)
    fine = [chirp(0.1) * 1e-6, np.float32([0, 1, -1]), np.float32([3, -5])]
    data = build(tmp_path / "b", [{"audio": encoded(samples, subtype="FLOAT")} for samples in fine])
    assert [sample["audio"].tolist() for sample in data] == [samples.tolist() for samples in fine]


@pytest.mark.parametrize("form", ["folder", "dataset", "stream", "parquet", "tar", "arrays", "export"])
def test_each_convention_gives_the_same_clips(form, tmp_path):
    files = {"0.wav": encoded(chirp(0.3)), "1.flac": encoded(chirp(0.2), "flac")}
    structs = [{"audio": {"bytes": content, "path": name}} for name, content in files.items()]
    if form == "folder":
        (inputs := tmp_path / "folder" / "train").mkdir(parents=True)
        for name, content in files.items():
            (inputs / name).write_bytes(content)
        inputs = as_csv(inputs / "metadata.csv", [{"file_name": name, "offset": ""} for name in files]).parent.parent
    elif form in ("dataset", "stream"):
        import datasets

        inputs = datasets.Dataset.from_list(structs).cast_column("audio", datasets.Audio())
        inputs = inputs.to_iterable_dataset() if form == "stream" else inputs
    elif form == "parquet":
        inputs = as_parquet(tmp_path / "data.parquet", structs)
    elif form == "tar":
        inputs = as_tar(tmp_path / "data.tar", [{name[2:]: content} for name, content in files.items()])
    elif form == "arrays":
        first, second = map(decoded, files.values())
        inputs = [{"audio": {"array": each, "sampling_rate": RATE}} for each in (first, np.stack([second] * 2))]
    else:
        build(tmp_path / "first", structs).export(inputs := tmp_path / "data.jsonl")
    data = build(tmp_path, inputs)
    assert [sample["audio"].tolist() for sample in data] == [decoded(content).tolist() for content in files.values()]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_is_named_wherever_it_is_cut_off(kind, tmp_path):
    content = encoded(chirp(3), kind)
    files = {f"{end}.{kind}": content[:end] for end in [0, 20, *np.linspace(50, len(content) - 40, 12, dtype=int)]}
    found = faults(tmp_path, [{"audio": name} for name in files], files)
    assert len(found) == len(files) and "is empty" in found[1]
    assert all(name in message for name, message in zip(files, found.values(), strict=True))


def test_a_wav_file_that_was_written_to_a_pipe_is_not_cut_off(tmp_path):
    content = bytearray(whole := encoded(chirp(0.1)))
    content[4:8] = content[40:44] = b"\xff" * 4
    assert (build(tmp_path, [{"audio": bytes(content)}])[0]["audio"] == decoded(whole)).all()


def test_an_mp3_that_does_not_state_its_length_is_read_whole_or_refused(tmp_path):
    def without_first_frame(mode):
        samples = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, RATE), np.zeros(RATE), chirp(4)])
        content = encoded(samples, "mp3", bitrate_mode=mode, compression_level=0.5)
        return content[content.index(b"\xff\xf3", 40) :]

    tag = b"ID3\3\0\0\0\0\x7f\x7f" + bytes(2**14 - 1)
    data = build(tmp_path / "a", [{"audio": start + without_first_frame("CONSTANT")} for start in (b"", tag)])
    assert all(6 <= size / RATE < 6.2 for size in data.sizes())
    records = [{"audio": without_first_frame("VARIABLE")}, {"audio": encoded(chirp(2), "mp3") * 2}]
    assert ["goes on past the length" in message for message in faults(tmp_path, records).values()] == [True, True]


def test_each_fault_of_a_record_is_named_in_one_pass(tmp_path):
    cases = {
        "'a.wav' lasts 1.00 s, but the duration is 1000;": {"duration": 1000},
        "lasts 1.00 s, so the stretch from 0.5 to 1.25 s is past its end": {"offset": 0.5, "duration": 0.75},
        "lasts 1.00 s, so the stretch from 1 s is past its end": {"offset": 1},
        "the end 0.2 is not after the start 0.5": {"start": 0.5, "end": 0.2},
        "the times {'offset': 0.1, 'start': 0.2} differ": {"offset": 0.1, "start": 0.2},
        "cut from 0 to 0.9, but the duration is 0.5": {"start": 0, "end": 0.9, "duration": 0.5},
        "has no channel 1: it has 1, numbered from 0": {"channel": 1},
        "the channel 'BBC' is no number": {"channel": "BBC"},
        "the offset -1 is not a time in seconds": {"offset": -1},
        "the duration '0:01' is not a time in seconds": {"duration": "0:01"},
        "the duration 0 is not a time": {"duration": 0},
        "'b.wav' is missing": {"audio": "b.wav"},
        "'manifest.jsonl' is not a whole WAV, FLAC, Ogg or MP3 file": {"audio": "manifest.jsonl"},
        "'none.wav' holds no sound": {"audio": "none.wav"},
        "'nan.wav' has samples that are not finite": {"audio": "nan.wav"},
        "is a URL": {"audio": "https://example.org/a.wav"},
        "7 is not sound": {"audio": 7},
        "there is no sound under audio, audio_filepath": {"audio": None},
        "has the sampling_rate None": {"audio": {"array": [0.5]}},
        "is int64 [2]; give its samples as floats": {"audio": {"array": [3000, 2], "sampling_rate": RATE}},
    }
    files = {"a.wav": encoded(chirp(1)), "none.wav": encoded(chirp(0)), "nan.wav": encoded([np.nan], subtype="FLOAT")}
    found = faults(tmp_path, [{"audio": "a.wav", **record} for record in cases.values()], files)
    assert [text for line, text in enumerate(cases, 1) if text not in found[line]] == []


def test_silence_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="'b.wav' is pure silence"):
        assert len(build(tmp_path, [{"audio": "b.wav"}], {"b.wav": encoded([0.0])})) == 1


def test_a_clip_past_the_limit_is_refused_from_its_header_and_a_stretch_of_it_is_not(tmp_path):
    content = bytearray(encoded(chirp(1), "flac"))
    content[22:26] = struct.pack(">I", 3600 * RATE)  # Decoding would find it cut off.
    records = [{"audio": "a.flac"}, {"audio": "a.flac", "offset": 0, "duration": 0.5}]
    [(line, message)] = faults(tmp_path, records, {"a.flac": content}).items()
    assert line == 1 and "lasts 3,600 s, and the limit for such a clip is 2,097 s" in message


def test_a_changed_clip_is_noticed_and_the_store_needs_no_clip(tmp_path):
    data = build(tmp_path, [{"audio": "a.wav"}], {"a.wav": encoded(chirp(0.1))})
    with pytest.raises(sb.DataError, match=r"a\.wav.*changed"):
        build(tmp_path, [{"audio": "a.wav"}], {"a.wav": encoded(chirp(0.2))})
    (tmp_path / "a.wav").unlink()
    assert len(sb.open_store(data.path)[0]["audio"]) == 1600


@pytest.mark.parametrize("budget", ["3s", {"audio": "3000ms"}, ("0.05min", None), {"audio": 3 * RATE}])
def test_a_cap_may_be_a_time(speech, budget):
    data = pickle.loads(pickle.dumps(sb.Mix([speech.select(range(10)), speech.select(range(10, 20))])))
    loader = sb.Loader(data, sb.Padded(budget, max_length="1.5s", overlong="skip"))
    assert (loader.strategy.budget, loader.strategy.max_length) == ((3 * RATE, None), (24_000, None))
    seen = []
    for batch in loader:
        assert batch["audio"].dtype == np.float32 and batch["audio"].size <= 3 * RATE
        for row, length, index in zip(batch["audio"], batch["audio_lengths"], batch["indices"], strict=True):
            assert row[:length].tolist() == speech[index]["audio"].tolist() and not row[length:].any()
            seen.append(index)
    assert sorted(seen) == list(range(15))


def test_overlong_sound_is_named_in_seconds(speech):
    for make in (sb.Loader, lambda data, strategy: sb.Stream({"speech": data}, [sb.Phase(1, strategy)])):
        with pytest.raises(sb.DataError, match=r"too long \(up to 2 s, 20\)") as caught:
            make(speech, sb.Padded("9s", max_length="1850ms"))
        assert "length 1.9 s in column audio, but max_length is 1.85 s" in caught.value.problems[0].message


@pytest.mark.parametrize("limit", ["1.5s", {"labels": 15}])
def test_cutting_a_clip_or_its_transcript_is_refused(speech, limit):
    for make in (sb.Loader, lambda data, strategy: list(sb.Stream({"speech": data}, [sb.Phase(4, strategy)]))):
        with pytest.raises(ValueError, match=r"sound and transcript would no longer match; .* overlong='skip'"):
            make(speech, sb.Padded("9s", max_length=limit, overlong="truncate"))
    with pytest.raises(sb.DataError) as caught:
        sb.Loader(speech, sb.Padded("9s", max_length=limit))
    assert "truncate" not in str(caught.value)
    loader = sb.Loader(speech, sb.Padded("9s", max_length=limit, overlong="skip"))
    assert sorted(index for batch in loader for index in batch["indices"]) == list(range(15))


def test_sound_without_a_transcript_may_be_truncated(tmp_path):
    data = build(tmp_path, [{"audio": encoded(chirp(1))}])
    [batch] = sb.Loader(data, sb.Padded("9s", max_length="0.5s", overlong="truncate"))
    assert np.array_equal(batch["audio"][0], data[0]["audio"][:8000])


def test_whispers_decoder_gets_the_tokenizers_ids_with_one_start_token(tmp_path):
    from transformers import AutoTokenizer

    folder = tokenizer_folder("openai/whisper-tiny")
    tokenizer = AutoTokenizer.from_pretrained(folder, language="german", task="transcribe")
    chosen = {name: fields.Text("text", tokenizer=tokenizer) for name in ("labels", "whole")}
    [sample] = sb.Records.build([{"text": "Guten Tag"}], tmp_path, fields=chosen)
    start = json.loads((folder / "config.json").read_text())["decoder_start_token_id"]
    assert [start, *sample["labels"]] == sample["whole"].tolist() == tokenizer("Guten Tag").input_ids
    assert tokenizer.decode(sample["labels"]).startswith("<|de|><|transcribe|>")


def test_whispers_labels_start_with_the_records_language_or_else_the_tokenizers(tmp_path):
    from transformers import AutoTokenizer

    def starts(tokenizer, *records):
        chosen = {"labels": fields.Text("text", tokenizer=tokenizer)}
        data = sb.Records.build([{"text": "a", **own} for own in records], tmp_path, fields=chosen, overwrite=True)
        return [bare.decode(sample["labels"]).removesuffix("<|notimestamps|>a<|endoftext|>") for sample in data]

    folder = tokenizer_folder("openai/whisper-tiny")
    bare, french = (
        AutoTokenizer.from_pretrained(folder, **own) for own in ({}, {"language": "fr", "task": "translate"})
    )
    with pytest.raises(sb.DataError, match="give a code such as 'de' under 'language'") as caught:
        starts(bare, {}, {"language": "de"}, {"language": "Elvish"}, {"language": "translate"})
    assert [problem.line for problem in caught.value.problems] == [1, 3, 4]
    assert starts(bare, {"language": "de"}, {"locale": "zh-CN"}) == ["<|de|><|transcribe|>", "<|zh|><|transcribe|>"]
    assert starts(french, {"language": "de"}, {}) == ["<|de|><|translate|>", "<|fr|><|translate|>"]
    held_out = sb.Records.build([{"text": "a", "language": "it"}], tmp_path / "held_out", like=tmp_path)
    assert bare.decode(held_out[0]["labels"]).startswith("<|it|><|translate|>")


def test_english_only_whisper_needs_no_language(tmp_path):
    from tokenizers import Tokenizer, models, processors

    frame = {"<|startoftranscript|>": 50257, "<|notimestamps|>": 50362}  # as in whisper-tiny.en
    english = Tokenizer(models.WordLevel({"a": 0, "b": 1, **frame}, "a"))
    english.post_processor = processors.TemplateProcessing([*frame, "$A"], special_tokens=list(frame.items()))
    [sample] = sb.Records.build([{"labels": "b"}], tmp_path, fields={"labels": fields.Text(tokenizer=english)})
    assert sample["labels"].tolist() == [50362, 1]


@pytest.mark.filterwarnings("ignore:snugbatch's encoder needs")
def test_text_that_the_tokenizer_mostly_lacks_is_refused_with_the_cause(tmp_path):
    from transformers import Wav2Vec2CTCTokenizer

    (vocabulary := tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
    chosen = {"labels": fields.Text("text", tokenizer=Wav2Vec2CTCTokenizer(vocabulary))}
    for text, fix in [("ab ba", "80% of the labels tokens, as in 'ab ba'; write the text in upper"), ("Я", "choose a")]:
        with pytest.raises(sb.DataError, match=fix):
            sb.Records.build([{"text": text}], tmp_path / "store", fields=chosen, skip_bad=True)
    with pytest.warns(sb.DataWarning, match="1 unknown labels token"):
        [sample] = sb.Records.build([{"text": "ab ba!".upper()}], tmp_path / "store", fields=chosen)
    assert sample["labels"].tolist() == [3, 4, 2, 4, 3, 1]


def test_floats_on_the_scale_of_whole_numbers_are_refused(tmp_path):
    def records(*peaks):
        return [{"audio": {"array": [0.0, peak], "sampling_rate": RATE}} for peak in peaks]

    [(line, message)] = faults(tmp_path, records(1.5, 16_384.0)).items()
    assert line == 2 and "reaches 16,384" in message and "divide 16-bit samples by 32,768" in message
    assert build(tmp_path, records(16_384 / 32_768))[0]["audio"].tolist() == [0, 0.5]


def test_sound_does_not_mix_with_an_array_of_its_name(speech, tmp_path):
    chosen = {"audio": fields.Array(), "labels": fields.Text(tokenizer="bytes")}
    arrays = sb.Records.build([{"audio": [0.5], "labels": "a"}], tmp_path, fields=chosen)
    with pytest.raises(ValueError, match=r"the same field audio, but part 0 has .*Audio"):
        sb.Mix([speech, arrays])


def test_clips_that_the_metadata_lacks_are_a_warning_also_once_the_store_is_built(tmp_path, recwarn):
    (folder := tmp_path / "clips").mkdir()
    (folder / "a.wav").write_bytes(clip := encoded(chirp(0.1)))
    as_csv(folder / "metadata.csv", [{"file_name": "./a.wav", "offset": ""}])
    assert len(build(tmp_path, folder)) == 1 and not recwarn
    for name in ("b.wav", "c.WAV"):
        (folder / name).write_bytes(clip)
    with pytest.warns(sb.DataWarning, match=r"no row for 2 files beside it, such as .*b\.wav"):
        build(tmp_path, folder)


def test_a_time_is_refused_for_what_is_not_sound_and_rates_do_not_mix(speech, tmp_path):
    with pytest.raises(ValueError, match="budget '3s' is a time, but labels is not an Audio field"):
        sb.plan(speech, sb.Padded({"labels": "3s"}))
    with pytest.raises(ValueError, match="'3s' is a time, but column 0 is not"):
        sb.plan([1, 2], sb.Padded("3s"))
    records = [{"audio": encoded(chirp(0.1))}]
    other = sb.Records.build(records, tmp_path / "other", fields={"audio": fields.Audio(sample_rate=8000)})
    with pytest.raises(ValueError, match="the same sample rate of audio"):
        sb.Mix([build(tmp_path, records), other])


def test_the_commands_build_show_and_plan_sound(tmp_path, cli):
    (tmp_path / "a.wav").write_bytes(encoded(chirp(1)))
    manifest = as_jsonl(tmp_path / "manifest.jsonl", [{"audio_filepath": "a.wav", "text": "HELLO"}] * 4)
    flags = ["--field", "audio=audio,sample_rate=8000", "--field", "labels=text,key=text,tokenizer=bytes"]
    store = tmp_path / "store"
    assert cli("build", "records", manifest, "--out", store, *flags).status == 0
    shown = cli("show", store).out
    assert "1.00 s at 8,000 Hz" in shown and "HELLO" in shown
    for budget, steps in [([], 1), (["--budget", "2s"], 2), (["--budget", "audio=1s,labels=64"], 4)]:
        assert cli("plan", store, *budget, "--json").json["steps"] == steps


def test_real_speech_is_stored_sample_for_sample(outside_data, tmp_path):
    manifest = outside_data / "speech/manifest.jsonl"
    data = build(tmp_path, manifest)
    for sample, line in zip(data, manifest.read_text().splitlines(), strict=True):
        expected = decoded((manifest.parent / json.loads(line)["audio_filepath"]).read_bytes())
        assert np.array_equal(sample["audio"], expected)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "iterator"])
def test_a_small_manifest_of_much_sound_is_cut_into_shards_that_keep_their_lines(form, tmp_path):
    (tmp_path / "a.wav").write_bytes(whole := encoded(chirp(4)))
    records = [{"audio": "a.wav", "offset": 9 if n == 25 else n / 10, "duration": 0.1} for n in range(40)]
    with pytest.warns(UserWarning, match="is past its end"):
        data = build(tmp_path, saved(form, tmp_path, records), root=tmp_path, shard_bytes=16_000, skip_bad=True, jobs=1)
    first = 1 + (form == "csv")
    assert data.summary()["shards"] >= 4 and [problem.line for problem in data.problems] == [25 + first]
    assert [data.place(index)[1] - first for index in range(39)] == [n for n in range(40) if n != 25]
    kept = np.delete(decoded(whole).reshape(40, -1), 25, axis=0)
    assert np.array_equal([sample["audio"] for sample in data], kept)
