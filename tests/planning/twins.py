"""Slow, plain versions of the planner's kernels."""

import math
from fractions import Fraction

from snugbatch.core.randomness import stream_key, uniforms


def copies(samples, *, repeats, seed, epoch, shuffle=True, **_):
    if repeats is None or not shuffle:
        return [1] * samples
    phases = map(Fraction, uniforms(stream_key(seed, 0, "plan/repeats"), range(samples)))
    return [
        math.floor(phase + Fraction(repeat) * (epoch + 1)) - math.floor(phase + Fraction(repeat) * epoch)
        for phase, repeat in zip(phases, repeats, strict=True)
    ]
