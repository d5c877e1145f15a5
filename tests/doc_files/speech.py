from tests.records.inputs import as_jsonl
from tests.records.test_audio import chirp, encoded


def prepare(folder):
    (folder / "clips").mkdir()
    for number in range(5):
        (folder / f"clips/{number}.flac").write_bytes(encoded(chirp(1 + number), "flac"))
    records = [{"audio_filepath": f"clips/{n}.flac", "duration": 1 + n, "text": "LA " * (1 + n)} for n in range(5)]
    as_jsonl(folder / "manifest.jsonl", records)
