"""From a folder of photos to a store."""

from typing import Any

from snugbatch.building.build import Build
from snugbatch.building.bundles import bundles
from snugbatch.building.jobs import unchanging
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import Problems
from snugbatch.core.types import StrPath
from snugbatch.datasets.images.files import HEADER_BYTES
from snugbatch.datasets.images.folder import Photo, PhotoFolder
from snugbatch.datasets.images.jobs import PhotoJob, files_of
from snugbatch.storage.sources import file_size

_MEAN_PHOTOS_IN_JOB = 512
_MOST_BYTES_IN_JOB = 64 << 20


def build_images(
    folder: StrPath, out: StrPath, *, quick: bool, field: str | None, encoding: str | None, **common: Any
) -> Build:
    """`common` is what every kind's build takes: `skip_bad`, `overwrite`, `jobs` and `engine`."""
    listing, problems = PhotoFolder(folder, skip=out), Problems()
    read_here = [*listing.metadata, *listing.multipliers]
    with unchanging(file.path for file in read_here):
        repeats = listing.repeats(problems, encoding=encoding)
        found = listing.photos(problems, field=field, encoding=encoding)
        photos = [photo for photo in found if repeats.get(photo.image.folder) != 0]
        options = {"quick": quick, "field": field, "encoding": encoding}
        build = Build(out, "images", options, [*read_here, *files_of(photos)], root=listing.root, **common)

    def size(photo: Photo) -> int:
        return HEADER_BYTES if quick else file_size(photo.image.path)

    with build:
        if not build.up_to_date:
            build.problems.extend(problems)
            for file in listing.multipliers:
                build.note_input(file.name, digest_json(repeats[file.folder]))
            runs = list(
                bundles(
                    photos,
                    lambda photo: photo.image.name,
                    mean=_MEAN_PHOTOS_IN_JOB,
                    size=size,
                    most_bytes=_MOST_BYTES_IN_JOB,
                )
            )
            sizes = [sum(map(size, run)) for run in runs]
            jobs = (PhotoJob(run, run_bytes, quick, encoding) for run, run_bytes in zip(runs, sizes, strict=True))
            build.run(jobs, total_bytes=sum(sizes))
            left_out = len(found) - len(photos)
            build.publish(info={"left_out": left_out} if left_out else None, assets={"repeats": repeats or None})
    return build
