"""Slow and plain versions of the kernels of `share`, and a reader of shared batches that knows only their keys."""

from itertools import takewhile

import numpy as np

IGNORED = -100


def prefix_depths(marked, added):
    head = [~token for token in takewhile(lambda token: token < 0, marked)]
    ladder = {base << shift for base in (32, 48) for shift in range(20)}
    return [
        depth
        for depth in range(1, len(head))
        if depth in ladder or depth == len(head) - 1 or (depth >= 8 and head[depth - 1] in added)
    ]


def common_depth(one, other):
    """Of two lists of (hash, depth)."""
    alike = list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
    return alike[-1][0][1] if alike else 0


def fill_rows(sizes, common, capacity, tried=8, looked_at=64):
    """Rows of (place, what it shares)."""
    left, rows, spare = list(range(len(sizes))), [], capacity // 200

    def following(last):
        places = [place for place in left if place > last][:looked_at]
        return [(place, sizes[place] - min(sizes[last], *common[last + 1 : place + 1])) for place in places]

    def best_to_follow(last, room):
        gaps = []
        for place, cost in [(place, cost) for place, cost in following(last) if cost <= room][:tried]:
            gap, others = room - cost, [own for _, own in following(place)]
            if not gaps and gap > spare and others and others[0] <= gap:
                return place, cost
            for other in others:
                if gap > spare and other <= room - cost:
                    gap = min(gap, room - cost - other)
            gaps.append((gap, place, cost))
            if gap <= spare:
                break
        return min(gaps)[1:] if gaps else None

    while left:
        rows.append(row := [])
        room, chosen = capacity, (left[0], sizes[left[0]])
        while chosen:
            place, cost = chosen
            left.remove(place)
            row.append((place, sizes[place] - cost))
            room -= cost
            chosen = best_to_follow(place, room)
    return rows


def seen_by(batch, place):
    """The flat positions that a token attends to, itself included."""
    bounds = batch.get("node_bounds", batch.get("cu_seq_lens_q"))
    ends = np.repeat(batch.get("subtree_ends", bounds[1:]), np.diff(bounds))
    assert (bounds[0], len(ends)) == (0, batch["input_ids"].size)
    return np.flatnonzero(ends[: place + 1] > place)


def predictions(batch):
    """Each target, as a model would meet it: the ids that it is predicted from, and then its own."""
    ids, labels, positions = (batch[key].ravel() for key in ("input_ids", "labels", "position_ids"))
    assert (batch["labels"][:, 0] == IGNORED).all()
    for place in np.flatnonzero(labels != IGNORED):
        seen = seen_by(batch, place - 1)
        assert positions[seen].tolist() == list(range(len(seen)))
        yield (*ids[seen].tolist(), int(labels[place]))


def predictions_alone(ids, trained):
    return [tuple(ids[: place + 1]) for place in range(1, len(ids)) if trained[place]]
