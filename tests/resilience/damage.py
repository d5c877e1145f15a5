"""Seeded damage to bytes and to JSON.

Each test makes a few trials. `DAMAGE_SECONDS=40` has each go on with fresh seeds for that long instead.
"""

import copy
import itertools
import json
import os
import random
import time
from contextlib import contextmanager, suppress

from snugbatch.core.digests import digest_json
from snugbatch.storage.manifest import FieldEntry, Manifest, ShardEntry

ODD_NUMBERS = [0, 1, -1, 2, 7, 255, 256, 65_535, 65_536, 2**31 - 1, 2**31, -(2**31), 2**32, 2**55, 2**63 - 1, -(2**63)]
ODD_VALUES = [*ODD_NUMBERS, 10**30, 0.5, 1e308, None, True, False, "", " ", "x", "é", "\0", "\ud800", "../x", [], {}]


def try_seeds(trial, quick):
    """Calls `trial(rng)`, and raises one failure of each sort, with its seed."""
    seconds = float(os.environ.get("DAMAGE_SECONDS", 0))
    seeds, deadline = range(quick), time.monotonic() + seconds
    if seconds:
        seeds = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(time.time_ns()))
    failures = {}
    for seed in seeds:
        print(seed)  # With `pytest -s`, the last line names the trial that crashed or hung.
        try:
            trial(random.Random(seed))
        except Exception as error:  # noqa: BLE001
            error.add_note(f"seed {seed}")
            failures.setdefault((type(error), _origin(error.__traceback__)), error)
    if failures:
        raise ExceptionGroup("damage was not handled", list(failures.values()))


def overwritten(content, rng):
    """The same length, but not the same bytes: a flipped bit, a stray number, or a run of one byte."""
    damaged = bytearray(content)
    while damaged == content:
        for _ in range(rng.choice([1, 1, 1, 2, 8])):
            at, width = rng.randrange(len(content)), rng.choice([1, 2, 4, 8])
            aligned = at - at % width
            at, patch = rng.choice(
                [
                    (at, bytes([content[at] ^ 1 << rng.randrange(8)])),
                    (aligned, (rng.choice(ODD_NUMBERS) % 256**width).to_bytes(width, "little")),
                    (at, rng.choice([b"\0", b"\xff"]) * rng.randint(1, 64)),
                ]
            )
            damaged[at : at + len(patch)] = patch[: len(content) - at]
    return bytes(damaged)


def mangled(content, rng):
    """Overwritten, cut off, or with a stretch lost, doubled or moved."""
    start = rng.randrange(len(content))
    end, elsewhere = start + rng.choice([1, 1, 2, 10, 100]), rng.randrange(len(content))
    return rng.choice(
        [
            overwritten(content, rng),
            content[:start],
            content[:start] + content[end:],
            content[:end] + content[start:],
            content[:elsewhere] + content[start:end] + content[elsewhere:],
            content[:start] + bytes([rng.choice(b'0123456789-.eE ,:"\\[]{}\t\n')]) + content[start + 1 :],
        ]
    )


def edited(document, rng):
    """A copy of a JSON value with one part dropped, doubled, renamed or replaced."""
    root = [copy.deepcopy(document)]
    parent, key = root, 0
    while parent is root or (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
        parent = parent[key]
        key = rng.choice(_keys(parent))
    value, sibling, how = parent[key], parent[rng.choice(_keys(parent))], rng.randrange(6)
    if how == 0:
        del parent[key]
    elif how == 1 and isinstance(parent, list):
        parent.insert(key, value)
    elif how == 1:
        parent[rng.choice([key[1:], key * 2])] = parent.pop(key)
    elif how == 2:
        parent[key] = sibling
    elif how == 3 and isinstance(value, int | float):
        parent[key] = not value if isinstance(value, bool) else value + rng.choice([-1, 1, 1000])
    elif how == 3 and isinstance(value, str) and value:
        parent[key] = mangled(value.encode(errors="replace"), rng).decode(errors="replace")
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return root[0]


@contextmanager
def forge_manifest(store):
    """Edits in the block get matching hashes, so that they reach the checks behind those."""
    path = store / "manifest.json"
    manifest = json.loads(path.read_bytes())
    header = {key: manifest.pop(key) for key in ("format", "format_version", "checksum", "fingerprint")}
    yield manifest
    header["checksum"] = digest_json(manifest)
    with suppress(TypeError, ValueError):  # Such shards are refused before the fingerprint is looked at.
        fields = [FieldEntry(**field) for field in manifest["fields"]]
        shards = [ShardEntry(**shard) for shard in manifest["shards"]]
        header["fingerprint"] = Manifest(**manifest | {"fields": fields, "shards": shards}).fingerprint
    path.write_text(json.dumps(header | manifest))


def _keys(container):
    return list(container) if isinstance(container, dict) else range(len(container))


def _origin(traceback):
    while traceback.tb_next:
        traceback = traceback.tb_next
    return traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
