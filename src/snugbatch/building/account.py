"""The account of a build: what it counted, as warnings or as a refusal."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from snugbatch.building.options import BuildOptions
from snugbatch.core.findings import DOUBTED, Findings
from snugbatch.core.problems import SHOWN_PROBLEMS, DataError, Problem, count, listing, warn
from snugbatch.inputs.blocks import RENAMED
from snugbatch.inputs.files import stored_path
from snugbatch.inputs.folders import relative_paths
from snugbatch.inputs.records import list_keys
from snugbatch.storage.manifest import FORMAT_VERSION, Manifest
from snugbatch.storage.store import Store


def settle(
    found: Findings, samples_by_input: Sequence[tuple[str, int]], options: BuildOptions
) -> dict[str, dict[str, int]]:
    """Turn what was counted into warnings, and give the counts that the manifest keeps.

    A topic that starts with a dot is not kept.
    """
    for message, tally in found.tallies.get(DOUBTED, {}).items():
        found.warn(tally, message)
    _warn_of_empty(found, samples_by_input)
    if samples_by_input and (unmet := options.edits.rename.keys() - found.counts(RENAMED).keys()):
        message = f"no record has {list_keys(sorted(unmet))} to rename; check the name"
        found.problems.warning(samples_by_input[0][0], None, message)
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
