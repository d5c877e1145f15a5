import io

import numpy as np
import pytest
import soundfile

from snugbatch.inputs.sound import read_clip


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_decoder_calls_no_python_that_could_swallow_an_interrupt(tmp_path, in_memory):
    class Interrupted(io.BytesIO if in_memory else io.FileIO):
        def read(self, *_):
            raise KeyboardInterrupt

        readinto = read

    samples = np.arange(16_000, dtype=np.float32) / 2**15
    soundfile.write(path := tmp_path / "clip.flac", samples, 16_000)
    with Interrupted(path.read_bytes() if in_memory else path) as file:
        assert np.array_equal(read_clip(file, 16_000).samples, samples)
