import json

from tests.doc_files import readme


def prepare(folder):
    readme.prepare(folder)
    records = [{"instruction": "Add one.", "input": str(number), "output": str(number + 1)} for number in range(5)]
    (folder / "alpaca.json").write_text(json.dumps(records), "utf-8")
