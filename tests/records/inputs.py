"""The same records, saved in each way."""

import csv
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image):
    image.save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def as_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def as_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def as_parquet(path, records):
    pq.write_table(pa.Table.from_pylist(records), path)
    return path


def as_tar(path, records):
    """Each value is a member's bytes."""
    with tarfile.open(path, "w") as archive:
        for number, record in enumerate(records):
            for extension, content in record.items():
                member = tarfile.TarInfo(f"{number:04}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


def as_dataset(_, records):
    import datasets

    return datasets.Dataset.from_list(records)


FORMS = {
    "jsonl": as_jsonl,
    "csv": as_csv,
    "parquet": as_parquet,
    "dataset": as_dataset,
    "iterator": lambda _, records: iter(records),
}


def saved(form, folder, records):
    return FORMS[form](folder / f"data.{form}", records)
