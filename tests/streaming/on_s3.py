"""What runs beside moto, in the sealed process: `python -m tests.streaming.on_s3 FUNCTION FOLDER`."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import snugbatch as sb
from benchmarks.offline_s3 import ROOT, SWITCHES, refuse_unless_sealed, s3_server
from snugbatch.core import retries
from tests.storage.buckets import numbered
from tests.streaming.tokens import PAD, contents, run

PHASES = [sb.Phase(60, sb.Packed(64, overlong="split"))]
OPTIONS = {"shuffle_shards": 2, "workers": 2}


class Faults:
    """In front of the server. Each of a shard's next requests meets what `plans` has for it."""

    def __init__(self):
        self.plans, self.served = {}, Counter()

    def around(self, application):
        def serve(request, start):
            name = request["PATH_INFO"].rpartition("/")[2]
            plan = self.plans.get(name)
            if request["REQUEST_METHOD"] != "GET" or not name.endswith(".arrow"):
                return application(request, start)
            if (fault := plan.pop(0) if plan else None) is None:
                self.served[name] += 1
                return application(request, start)
            if fault == "denied":
                start("403 Forbidden", [])
                said = f"{SWITCHES['AWS_ACCESS_KEY_ID']} may not"
                return [f"<Error><Code>AccessDenied</Code><Message>{said}</Message></Error>".encode()]
            if fault == "busy":
                start("503 Slow Down", [])
                return [b"<Error><Code>SlowDown</Code><Message>Later</Message></Error>"]
            content = b"".join(application(request, lambda *_: None))
            start("200 OK", [("Content-Length", str(len(content))), ("Connection", "close")])
            return [content[:100] if fault == "cut" else content[::-1]]

        return serve


def faults(folder):
    retries._PAUSES, server = (0, 0), Faults()
    local = sb.Tokens(
        numbered(folder / "store", np.random.default_rng(0).integers(1, 33, 250).tolist()).path, pad_id=PAD
    )
    expected, names = contents(run({"a": local}, PHASES, **OPTIONS)[0]), [one.entry.file for one in local._table.shards]
    with s3_server(server.around) as bucket:
        url = local.upload(f"{bucket}/store").url

        def opened(cache):
            return {"a": sb.Tokens(url, cache=folder / cache, pad_id=PAD)}

        server.plans = {name: [fault] for name, fault in zip(names, ["busy", "cut", "garbled"], strict=False)}
        found = {"mended": contents(run(opened("first"), PHASES, **OPTIONS)[0]) == expected}
        found["unmet"], found["served"] = sum(map(len, server.plans.values())), sorted(set(server.served.values()))

        last = names[
            local._table.shards_of(np.array([sb.Stream({"a": local}, PHASES, **OPTIONS).samples_at(-1)[0].sample]))[0]
        ]
        for fault in ("garbled", "denied"):
            server.plans, before = {last: [fault] * 1000}, []
            stream = sb.Stream(opened(fault), PHASES, **OPTIONS)
            try:
                for batch in stream:
                    before.append((batch,))
            except OSError as error:
                found[fault] = str(error).replace(last, "SHARD")
            server.plans = {}
            after, _ = run(opened(fault), PHASES, state=stream.state_dict(), **OPTIONS)
            found[f"resumed after {fault}"] = bool(before and after) and contents(before + after) == expected
    print(json.dumps(found))


def example(folder):
    with s3_server() as bucket:
        command = [sys.executable, ROOT / "examples/pretraining.py", f"{bucket}/toy"]
        subprocess.run(command, cwd=folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)


if __name__ == "__main__":
    refuse_unless_sealed()
    globals()[sys.argv[1]](Path(sys.argv[2]))
