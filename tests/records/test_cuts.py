"""The part of a recording that a record means, and files that are not what they seem."""

import io
import json

import numpy as np
import pytest
import soundfile

import snugbatch as sb
from snugbatch.inputs import sound
from tests.records.inputs import as_csv, as_tar
from tests.records.test_audio import RATE, build, chirp, decoded, encoded, faults

STEREO = encoded(np.column_stack([chirp(3), chirp(3)[::-1]]))
LEFT, RIGHT = decoded(STEREO).T


@pytest.mark.parametrize("form", ["path", "csv", "bytes", "struct", "array", "tar"])
def test_sound_is_cut_as_its_record_says_however_it_arrives(form, tmp_path):
    cuts = [
        {"start": 2, "end": 3},
        {"offset": 2, "duration": 1},
        {"start": 2 * RATE, "stop": 3 * RATE, "duration": 1.0},
        {"start": 2, "end": 3, "duration": 1},
        {"start": 2},
    ]
    cuts = [cut | {"channel": 1} for cut in cuts] + [{"end": 1, "channel": 0}]
    (tmp_path / "a.wav").write_bytes(STEREO)
    array = {"array": decoded(STEREO), "sampling_rate": RATE}
    audio = {"bytes": STEREO, "struct": {"bytes": STEREO, "path": "a.wav"}, "array": array}.get(form, "a.wav")
    records = [{"audio": audio, **cut} for cut in cuts]
    if form == "csv":
        blank = {key: "" for record in records for key in record}
        records = as_csv(tmp_path / "clips.csv", [blank | record for record in records])
    elif form == "tar":
        records = as_tar(tmp_path / "clips.tar", [{"wav": STEREO, "json": json.dumps(cut).encode()} for cut in cuts])
    data = build(tmp_path, records, root=tmp_path)
    assert np.array_equal([sample["audio"] for sample in data], [RIGHT[2 * RATE :]] * 5 + [LEFT[:RATE]])
    assert not data.problems and len(set(data._subjects())) == 1


def test_all_cuts_of_a_recording_share_its_subject_in_any_store(tmp_path):
    files = {"long.wav": encoded(chirp(40)), "copy.wav": encoded(chirp(40)), "other.wav": encoded(chirp(2))}
    data = build(tmp_path, [{"audio": name, "start": n, "end": n + 1} for name in files for n in (0, 1)], files)
    whole = build(tmp_path / "bytes", [{"audio": files["long.wav"]}])
    assert (data._subjects() == whole._subjects()).tolist() == [True] * 4 + [False] * 2


def test_a_recording_is_decoded_once_for_cuts_in_any_order(tmp_path, monkeypatch):
    spans, decode = [], sound._decode
    monkeypatch.setattr(sound, "_decode", lambda file, *span: spans.append(span) or decode(file, *span))
    files = {"a.mp3": encoded(chirp(75), "mp3"), "b.mp3": encoded(chirp(74), "mp3")}
    starts = [3, 1, 2.5, 70.25, 0, 71]
    records = [{"audio": name, "offset": start, "duration": 1} for start in starts for name in files]
    data = build(tmp_path, records, files, jobs=1)
    assert spans == [(0, 4 * RATE), (70.25 * RATE, 72 * RATE)] * 2
    wholes = {name: soundfile.read(tmp_path / name, dtype="float32")[0] for name in files}
    for sample, record in zip(data, records, strict=True):
        expected = wholes[record["audio"]][round(record["offset"] * RATE) :][:RATE]
        np.testing.assert_allclose(sample["audio"], expected, rtol=0, atol=1e-6)
    assert build(tmp_path / "apart", records, root=tmp_path, shard_bytes=1, jobs=1).fingerprint == data.fingerprint


def test_a_duration_that_leaves_sound_out_needs_an_offset(tmp_path):
    files, record = {"a.wav": encoded(chirp(2.4))}, {"audio": "a.wav", "duration": 2}
    assert 'the duration is 2; correct it (in seconds), or add "offset": 0' in faults(tmp_path, [record], files)[1]
    data = build(tmp_path, [record | {"offset": 0}, record | {"duration": 2.4}], files)
    assert data.sizes().tolist() == [2 * RATE, 2.4 * RATE]


def test_a_clip_that_is_cut_already_needs_its_times_ignored(tmp_path):
    records = [{"audio": (content := encoded(chirp(1))), "start": 30, "end": 31, "channel": "BBC"}]
    assert "pass ignore=['channel']" in faults(tmp_path, records)[1]
    with pytest.raises(sb.DataError, match="if the clip is cut already, list their keys in ignore="):
        build(tmp_path, records, ignore=["channel"])
    assert np.array_equal(build(tmp_path, records, ignore=["channel", "start", "end"])[0]["audio"], decoded(content))


def test_channels_that_cancel_are_refused_until_one_is_chosen(tmp_path):
    opposed, one_sided = (encoded(np.outer(chirp(1), gains)) for gains in ([1, -0.95], [1, 0, 0, 0]))
    [(line, message)] = faults(tmp_path, [{"audio": one_sided}, {"audio": opposed}]).items()
    assert line == 2 and 'cancel when they are averaged; choose one, as with "channel": 0' in message
    assert np.array_equal(build(tmp_path, [{"audio": opposed, "channel": 0}])[0]["audio"], decoded(opposed)[:, 0])


def test_a_wav_file_whose_header_gives_no_size_is_named_for_that(tmp_path):
    content = bytearray(whole := encoded(chirp(0.1)))
    content[40:44] = bytes(4)
    assert "its header gives the size of its sound as 0" in faults(tmp_path, [{"audio": bytes(content)}])[1]
    content[40:44] = (len(content) - 44).to_bytes(4, "little")
    assert np.array_equal(build(tmp_path, [{"audio": bytes(content)}])[0]["audio"], decoded(whole))


def test_a_codec_that_cannot_seek_is_cut_too(tmp_path):
    content = encoded(chirp(30), subtype="GSM610")
    whole = soundfile.read(io.BytesIO(content), 30 * RATE, dtype="float32")[0]
    data = build(tmp_path, [{"audio": content, "offset": offset, "duration": 1} for offset in (1, 28)])
    assert np.array_equal([sample["audio"] for sample in data], whole.reshape(30, -1)[[1, 28]])


@pytest.mark.parametrize("format", ["NIST", "RF64", "VOC", "W64", "AIFF", "AU"])
def test_other_containers_are_read_whole_or_refused(format, tmp_path):
    content = encoded(chirp(1), format=format)
    [(line, message)] = faults(tmp_path, [{"audio": content}, {"audio": content[:20_000]}]).items()
    assert line == 2 and "is cut off" in message
