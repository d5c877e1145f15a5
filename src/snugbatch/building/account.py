"""The account of a build: which fields of the records it read, which it did not, and what it guessed."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from snugbatch.core.findings import DOUBTED, READ, UNREAD, Findings
from snugbatch.core.problems import SHOWN_PROBLEMS, DataError, Problem, count, listing, quote, warn
from snugbatch.inputs.files import stored_path
from snugbatch.inputs.folders import relative_paths
from snugbatch.storage.manifest import FORMAT_VERSION, Manifest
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


def settle(found: Findings, samples_by_input: Iterable[tuple[str, int]]) -> dict[str, dict[str, int]]:
    """Turn what was counted into warnings, and give the counts that the manifest keeps.

    A topic that starts with a dot is a field's own affair.
    """
    for message, tally in found.tallies.get(DOUBTED, {}).items():
        found.warn(tally, message)
    _warn_of_empty(found, samples_by_input)
    read = {name.lower() for name in found.counts(READ)}
    for name, tally in found.tallies.get(UNREAD, {}).items():
        if warning := _unread_field_warning(name, read):
            found.warn(tally, f"{quote(name)} is not read, in {{n record}}, but {warning}")
    return {topic: found.counts(topic) for topic in sorted(found.tallies) if topic != DOUBTED and topic[0] != "."}


def refusal(
    problems: Sequence[Problem], listed: Path, reason: str | None = None, *, is_published: bool = False
) -> DataError:
    """The error for bad records that the user has not chosen to skip, or that cannot be skipped for that `reason`."""
    if reason is not None:
        return DataError(f"Nothing was published: {reason}. All is listed in {listed}.", problems)
    errors = count(sum(problem.severity == "error" for problem in problems), "error")
    outcome = "the store was built without them" if is_published else "nothing was published"
    fix = "Mend the input, or pass skip_bad=True (--skip-bad) to go on without the bad records."
    return DataError(f"{errors}; {outcome}. All are listed in {listed}. {fix}", problems)


def warn_of(problems: Sequence[Problem], listed: Path) -> None:
    lines, errors = [listing(problems)], sum(problem.severity == "error" for problem in problems)
    if errors or len(problems) > SHOWN_PROBLEMS:
        skipped = f"Skipped {count(errors, 'bad record')}. " if errors else ""
        lines.append(f"{skipped}All are listed in {listed}.")
    if problems:
        warn("\n".join(lines))


def warn_if_older(manifest: Manifest, folder: Path) -> None:
    if manifest.version < FORMAT_VERSION:
        warn(
            f"{folder} was built by an earlier release, and stays as it is so that its runs can go on; for today's"
            " results, build into a new folder"
        )


def warn_of_unlisted(store: Store) -> None:
    """A `metadata` file stands for its whole folder, so name the clips or images there that no record has."""
    folders = {path.parent for path in map(Path, store.sources.paths.values()) if path.stem == "metadata"}
    if not folders or store.sources.root is None:
        return
    root = Path(store.sources.root)
    names = (name for shard in store.table.shards for name in shard.info.get("links", ()))
    listed = {os.path.normpath(stored_path(root, name)) for name in names}
    suffixes = tuple({"." + path.rpartition(".")[2].lower() for path in listed})
    present = {f"{folder}{os.sep}{name}" for folder in folders for name in relative_paths(folder)}
    if unlisted := sorted(path for path in present - listed if path.lower().endswith(suffixes)):
        warn(
            f"the metadata has no row for {count(len(unlisted), 'file')} beside it, such as {unlisted[0]}, so the"
            " store lacks them; add the rows, or move the files away"
        )


def _warn_of_empty(found: Findings, samples_by_input: Iterable[tuple[str, int]]) -> None:
    """Warn once if the store has no samples, or else if some inputs gave none. An error has said enough."""
    samples: Counter[str] = Counter()
    for name, own in samples_by_input:
        samples[name] += own
    faulty = {problem.file for problem in found.problems.errors}
    empty = [name for name, own in samples.items() if not own and name not in faulty]
    if not samples.total() and not faulty:
        message = "no record was taken, so the store has no samples; check the input"
        found.problems.warning(next(iter(samples), "the input"), None, message)
    elif empty:
        others = f", or in {count(len(empty) - 1, 'other')}" if len(empty) > 1 else ""
        found.problems.warning(empty[0], None, f"no record is in this input{others}; check it, or remove it")


def _unread_field_warning(name: str, read: Collection[str]) -> str | None:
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
            if name.startswith("messages.") and "mask" in meaning:
                keep = f"give the turn a 'weight' of 0 for no loss, or {keep}"
            if words[-1].startswith("image") and _DIALOGUES.intersection(read):
                keep = f"for dialogues about images pass processor= (--processor); else {keep}"
            return f"looks like {meaning}, and {effect}; {keep}"
    return None
