"""What a release saved opens as it did then, and its runs go on with the same batches."""

import pytest

from tests.saved import archives, digests
from tests.saved.archives import ARCHIVES, RELEASES, saved_runs
from tests.saved.builds import BUILDS
from tests.saved.runs import RUNS, STORES, Run, store

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

#: The stores whose images are linked files, with the folder where their paths start.
ROOTS = {"photos": "photos", "photos-masked": "masked", "records-images": ".", "vision-llava": "."}
#: In these runs, the releases made a target of the closing token that truncation puts there.
MENDED = {"text-cut", "text-wordpiece-cut", "stream", "stream-files", "stream-uploaded"}
LOSS_KEYS = {"labels", "num_items_in_batch"}


def each_run_with(part, among=RUNS):
    found = [(release, name) for release in ARCHIVES for name, run in saved_runs(release).items() if part in run]
    return pytest.mark.parametrize(("release", "name"), [(release, name) for release, name in found if name in among])


def assert_resumes(loader, saved):
    loader.load_state_dict(saved["state"])
    digests.assert_same(digests.batches(loader), saved["batches"])


def test_the_newest_archive_has_every_run():
    assert saved_runs(ARCHIVES[-1]).keys() == RUNS.keys()


@each_run_with("facts")
def test_fingerprint_sizes_and_places_are_the_same(release, name, in_place):
    assert digests.facts(RUNS[name].data()) == saved_runs(release)[name]["facts"]


@each_run_with("samples")
def test_samples_are_the_same(release, name, in_place):
    digests.assert_same(digests.samples(RUNS[name].data()), saved_runs(release)[name]["samples"])


@each_run_with("state")
def test_a_state_is_followed_by_the_same_batches(release, name, in_place):
    saved = saved_runs(release)[name]
    if name in MENDED and release in RELEASES:
        saved = {**saved, "batches": [{key: own[key] for key in own.keys() - LOSS_KEYS} for own in saved["batches"]]}
    assert_resumes(RUNS[name].start(), saved)


@pytest.mark.parametrize("local_files", ["stale", "lost"])
@each_run_with("state", among=[*ROOTS, "text", "pairs-keyed", "lines", "photos-embedded", "cache-latents"])
def test_a_store_that_has_moved_needs_only_its_root(release, name, local_files, moved, tmp_path):
    if local_files == "lost":
        for file in archives.local_files(tmp_path):
            file.unlink()
    run = RUNS[name]
    options = {"root": ROOTS[name]} if name in ROOTS else {}
    assert_resumes(Run(lambda: store(name, **options), run.strategy).start(), saved_runs(release)[name])


@each_run_with("facts", among=BUILDS)
def test_a_store_passes_its_check(release, name, in_place, cli):
    assert cli("check", STORES / name).status == 0
