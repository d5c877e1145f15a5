import itertools
import sys

import numpy as np
import pytest
import soundfile

from snugbatch.inputs.cuts import Cut
from snugbatch.inputs.sound import open_recording, read_clips


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("in_memory", [False, True])
def test_an_interrupt_at_any_call_during_decoding_comes_through(tmp_path, in_memory):
    samples = np.arange(1600, dtype=np.float32) / 2**15
    soundfile.write(path := tmp_path / "clip.flac", samples, 16_000)
    source = path.read_bytes() if in_memory else str(path)

    def decode():
        with open_recording(source) as recording:
            return read_clips(recording, {0: Cut(None, None, None, None)}, 16_000)[0]

    def interrupt(frame, event, argument):
        if event == "call" and next(calls) == moment:
            raised.append(moment)
            raise KeyboardInterrupt

    decode()
    raised = []
    for moment in itertools.count():  # noqa: B007 - `interrupt` reads it
        calls = itertools.count()
        sys.setprofile(interrupt)
        try:
            clip = decode()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
    assert moment > 20 and moment not in raised and np.array_equal(clip, samples)
