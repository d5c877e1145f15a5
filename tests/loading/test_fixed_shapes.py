import numpy as np
import pytest

import snugbatch as sb


@pytest.mark.parametrize(("options", "bound"), [({}, 128), ({"max_length": 64}, 256)])
def test_the_boundaries_have_room_for_the_fullest_batch_of_the_plan(tmp_path, options, bound):
    lengths = np.random.default_rng(0).integers(30, 60, 1000)
    sb.Tokens.build([{"input_ids": [1] * length} for length in lengths], tmp_path / "s", jobs=1)
    strategy = sb.Packed(2048, rows=2, tail="fill", method="concat", **options)
    loaders = (sb.Loader(sb.Tokens(tmp_path / "s", fixed_shapes=own), strategy) for own in (True, False))
    for fixed, plain in zip(*loaders, strict=True):
        assert len(fixed["cu_seq_lens_q"]) == bound + 1
        assert np.array_equal(np.unique(fixed["cu_seq_lens_q"]), plain["cu_seq_lens_q"])
