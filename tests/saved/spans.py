"""A user's own field. A saved store names this class and its option."""

import numpy as np

import snugbatch as sb


class Spans(sb.Field):
    def __init__(self, key=None, *, shift=0):
        super().__init__(key)
        self.shift = shift

    def encode(self, value):
        return np.array([span.split("-") for span in value.split()], np.int32)

    def size(self, stored):
        return len(stored)

    def decode(self, stored):
        return stored + self.shift
