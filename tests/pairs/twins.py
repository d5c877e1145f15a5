"""Plain versions of what SLTUNET does, to compare with."""


def sltunet_batches(buffer, lengths, budget):
    """Its rule for one buffer: sort by the longer side, and cut while count × longest stays below the budget."""
    batches, longest = [], 0
    for pair in sorted(buffer, key=lambda pair: max(lengths[pair])):
        longest = max(longest, *lengths[pair])
        if not batches or (len(batches[-1]) + 1) * longest >= budget:
            batches.append([])
        batches[-1].append(pair)
    return batches


def sparse_labels(rows):
    """(row, column) and value of each id, in row order."""
    return [([row, column], value) for row, ids in enumerate(rows) for column, value in enumerate(ids)]
