"""The account of a build: which fields of the records it read, which it did not, and what it guessed."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path

from snugbatch.core.problems import count, quote, warn
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import GUESSED, READ, UNREAD
from snugbatch.inputs.files import stored_path
from snugbatch.inputs.folders import relative_paths
from snugbatch.storage.store import Store

_KEEP = "store it with keep=[{name}] (--keep), or remove it"
#: By the last word of its name, what an unread field seems to be, and how to have it read.
_MEANINGS = {
    r"weights?|loss": ("a weight", "all records count alike"),
    r"masks?|masked": ("a mask", "nothing is masked by it"),
    r"labels?": ("a label", "all records are trained on, whatever it says"),
    r"images?|videos?|audios?": ("pictures or sound", "the samples are without them"),
    r"chosen|rejected": ("an answer", "the samples are without it"),
    r"tools|functions|history|reasoning|thinking": ("a part of a dialogue", "the samples are without it"),
}
_FORM_WORDS = {"path", "paths", "file", "files", "text", "prompt", "message", "content"}
_ANSWERS = {"output", "completion", "response", "answer", "chosen", "messages", "conversations"}
_PROMPTS = {"instruction", "input", "context", "documents", "prompt", "question", "messages", "conversations"}
_DIALOGUES = {"messages", "conversations"}


def settle_account(found: Findings) -> dict[str, int]:
    """Note the unread fields and the guesses in `found`, with their warnings. Gives the counts of the fields read.

    A build that has read everything and guessed nothing adds nothing to its manifest.
    """
    read, unread = found.tallies(READ), found.tallies(UNREAD)
    for key, tallies in (("unused_fields", unread), ("guesses", found.tallies(GUESSED))):
        if tallies:
            found.info[key] = {name: tally.count for name, tally in tallies.items()}
    for name, tally in unread.items():
        if doubt := _doubt(name, {other.lower() for other in read}):
            found.warn(tally, f"{quote(name)} is not read, in {count(tally.count, 'record')}, but {doubt}")
    return {name: tally.count for name, tally in read.items()}


def warn_of_empty(found: Findings, samples: int, paths: Mapping[str, str]) -> None:
    """One warning if the store has no samples, or else if some inputs gave none. An error has said enough."""
    rows: Counter[str] = Counter()
    for name, own in (source for shard in found.shards for source in shard.info.get("sources", ())):
        rows[name] += own
    faulty = {problem.file for problem in found.problems.errors}
    empty = [name for name, own in rows.items() if not own and faulty.isdisjoint([name, paths.get(name)])]
    if not samples and not faulty:
        name = next(chain(empty, (shard.file for shard in found.shards), paths), "the input")
        found.problems.warning(name, None, "no record was taken, so the store has no samples; check the input")
    elif empty:
        others = f", or in {count(len(empty) - 1, 'other')}" * (len(empty) > 1)
        found.problems.warning(empty[0], None, f"no record is in this input{others}; check it, or remove it")


def warn_of_unlisted(store: Store) -> None:
    """A `metadata` file stands for its whole folder, so name the clips or images there that no record has."""
    folders = {path.parent for path in map(Path, store.sources.paths.values()) if path.stem == "metadata"}
    if not folders or store.sources.root is None:
        return
    root = Path(store.sources.root)
    names = (name for shard in store.table().shards for name in shard.info.get("links", ()))
    listed = {os.path.normpath(stored_path(root, name)) for name in names}
    suffixes = tuple({"." + path.rpartition(".")[2].lower() for path in listed})
    present = {f"{folder}{os.sep}{name}" for folder in folders for name in relative_paths(folder)}
    if unlisted := sorted(path for path in present - listed if path.lower().endswith(suffixes)):
        warn(
            f"the metadata has no row for {count(len(unlisted), 'file')} beside it, such as {unlisted[0]}, so the"
            " store lacks them; add the rows, or move the files away"
        )


def _doubt(name: str, read: Collection[str]) -> str | None:
    """Why an unread field may change the meaning of its records, and what to do."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.rpartition(".")[2])] or [""]
    keep = "remove it if it does not matter" if name.startswith("messages.") else _KEEP.format(name=quote(name))
    # Beside a whole dialogue, a `prompt` or the like is mostly a copy of its first turn.
    answers = _ANSWERS if name.lower() in ("context", "documents") else _ANSWERS - _DIALOGUES
    if name.lower() in _PROMPTS and answers.intersection(read):
        return f"looks like a part of the prompt; join it to the prompt, leave out field= (--field), or else {keep}"
    while len(words) > 1 and words[-1] in _FORM_WORDS:
        words.pop()
    if words[0] == "system" and words[1:] in ([], ["instruction"]):
        return f"looks like a system prompt; put it into the text, or give a dialogue and a chat template, or {keep}"
    if words[0] in ("score", "rating", "reward") and words[-1] in ("chosen", "rejected"):
        return None
    for pattern, (meaning, effect) in _MEANINGS.items():
        if re.fullmatch(pattern, words[-1]):
            turns = "give the turn a 'weight' of 0 for no loss, or " * (
                name.startswith("messages.") and "mask" in meaning
            )
            vision = "for dialogues about images pass processor= (--processor); else " * (
                words[-1].startswith("image") and bool(_DIALOGUES.intersection(read))
            )
            return f"looks like {meaning}, and {effect}; {turns}{vision}{keep}"
    return None
