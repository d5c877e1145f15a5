import json

import numpy as np


def prepare(folder):
    for number in range(8):
        np.save(folder / f"{number}.npy", np.ones((20 + 10 * number, 4)))
    records = [
        {"features": f"{number}.npy", "text": "word " * (number + 1), "speaker": number % 3} for number in range(8)
    ]
    (folder / "clips.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
