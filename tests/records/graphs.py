"""A field from outside the package, written against its public names alone."""

import numpy as np

import snugbatch as sb


class Edges(sb.Field):
    """A graph's edges, written as in "0-1 1-2". Its size is their number."""

    def __init__(self, key=None, *, both_ways=False):
        super().__init__(key)
        self.both_ways = both_ways

    def encode(self, value):
        try:
            edges = np.array([edge.split("-") for edge in value.split()], np.int32).reshape(-1, 2)
        except ValueError:
            raise ValueError(f"{value!r} is not a list of edges; write them as in '0-1 1-2'") from None
        return np.concatenate([edges, edges[:, ::-1]]) if self.both_ways else edges

    def size(self, stored):
        return len(stored)

    def collate(self, values, size):
        padded = np.full((len(values), size, 2), -1)
        for row, edges in zip(padded, values, strict=True):
            row[: len(edges)] = edges
        return padded


def ring(nodes):
    return " ".join(f"{node}-{(node + 1) % nodes}" for node in range(nodes))
