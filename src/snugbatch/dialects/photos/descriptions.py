"""Which file describes each photo of a folder: a table of metadata, a text file beside it, or JSON."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from snugbatch.core.files import stamp
from snugbatch.core.problems import DataError, count, quote
from snugbatch.dialects.photos.captions import CAPTION_SUFFIXES
from snugbatch.dialects.photos.files import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES, FolderFile, FolderFiles, whole_stem
from snugbatch.dialects.photos.json_captions import ImageFinder, listed_rows, read_json
from snugbatch.dialects.photos.metadata import METADATA_NAMES, NEXT_SOURCE, RowCaptions, read_metadata
from snugbatch.fields.findings import Findings
from snugbatch.inputs.block_records import UNREAD


@dataclass(frozen=True, slots=True)
class Photo:
    image: FolderFile
    #: Where the caption may be, in order. If `caption` is known already, the metadata file that gave it.
    caption_files: tuple[FolderFile, ...]
    caption: str | None = None
    #: If fields are kept: the metadata file that lists the image, and its row there.
    row: tuple[FolderFile, Mapping[str, Any]] | None = None
    #: What its folder's name gives, should it have no caption of its own.
    folder_caption: str | None = None


class Descriptions:
    """`kept` are the keys of a row that are stored too. A result by image name has a photo for each row."""

    #: Whether `IMG_1.jpg.txt` counts beside `IMG_1.txt`.
    whole_names = True

    def __init__(
        self, files: FolderFiles, found: Findings, *, field: str | None, kept: Collection[str], encoding: str | None
    ) -> None:
        self._files, self._found, self._problems = files, found, found.problems
        self._field, self._kept, self._encoding = field, kept, encoding
        self._notes = list(filter(None, map(files.by_stem, CAPTION_SUFFIXES)))
        self.rows = RowCaptions(found, field, kept)
        #: The files that were read here, each with its stamp from before.
        self.read: dict[FolderFile, str] = {}

    def photo(self, image: FolderFile) -> Photo:
        """With the text files beside it."""
        stems = (whole_stem(image), image.stem) if self.whole_names else (image.stem,)
        return Photo(image, tuple(notes[stem] for notes in self._notes for stem in stems if stem in notes))

    def in_metadata(self, metadata: Sequence[FolderFile]) -> dict[str, list[Photo]]:
        listed: dict[str, list[Photo]] = {}
        self.read |= {file: stamp(file.location) for file in metadata}
        for file in sorted(metadata, key=lambda file: METADATA_NAMES.index(file.base_name.lower())):
            rows: dict[str, list[Photo]] = defaultdict(list)
            start = len(self._problems)
            for path, line, row in read_metadata(file.path, self._files.root, self._problems, encoding=self._encoding):
                image = self._files.at(path)
                rows[image.name].append(self._of_row(image, file, line, row))
            self.rows.warn_of_rows_without()
            self._problems[start:] = sorted(self._problems[start:], key=lambda problem: problem.line or 0)
            if again := [name for name in rows if name in listed]:
                images = f"{count(len(again), 'image')}, such as {quote(again[0])}"
                message = f"another metadata file lists {images}, and its rows apply; remove them from one of the two"
                self._problems.warning(file.location, None, message)
            listed = rows | listed
        return listed

    def in_json(self, images: Sequence[FolderFile]) -> dict[str, list[Photo]]:
        """For the photos that have no text file, or for all if fields are asked for."""
        files, listed, wanted = self._files.by_stem(".json"), defaultdict(list), set()
        for image in images if files else ():
            own = files.pop(whole_stem(image), None) or files.pop(image.stem, None)
            if self._field is None and not self._kept and self.photo(image).caption_files:
                if own:
                    self._found.tally(UNREAD, "*.json", own.location, None)
            elif own and isinstance(value := self._json(own), dict | str):
                row = value if isinstance(value, dict) else {"caption": value}
                listed[image.name].append(self._of_row(image, own, None, row, by_name=True))
            else:
                wanted.add(image)
        finder = ImageFinder(self._files.ending_in(*IMAGE_SUFFIXES) if wanted else ())
        for file in files.values() if wanted else ():
            rows = [(finder.find(row.get("file_name"), file), row) for row in listed_rows(self._json(file))]
            for image, row in ((found[0], row) for found, row in rows if len(found) == 1 and found[0] in wanted):
                photo = self._of_row(image, file, None, row, by_name=True)
                if photo.caption is not None or (photo.row and image.name not in listed):
                    listed[image.name].append(photo)
            if 0 < len(lost := [row.get("file_name") for found, row in rows if len(found) != 1]) < len(rows):
                which = f"{count(len(lost), 'row')} whose image is missing or in several folders"
                self._problems.warning(file.location, None, f"passed over {which}, such as {quote(lost[0])}")
        return listed

    def in_coco(self, coco: FolderFile) -> list[Photo]:
        """Those that the file lists, and no others."""
        finder = ImageFinder(self._files.ending_in(*IMAGE_SUFFIXES, *OTHER_IMAGE_SUFFIXES))
        if not (rows := list(listed_rows(self._json(coco)))):
            raise DataError.at(coco.location, None, "none of its annotations has a caption; give COCO's captions file")
        photos = []
        for row in rows:
            if len(found := finder.find(row.get("file_name"), coco)) == 1:
                photos.append(self._of_row(found[0], coco, None, row))
            else:
                fault = f"{quote(row.get('file_name'))} is {f'in {len(found)} folders' if found else 'missing'}"
                self._problems.error(coco.location, None, f"the image {fault}; give its folder as --root (root=)")
        return photos

    def report_unlisted(self, images: Iterable[FolderFile], metadata: Sequence[FolderFile]) -> None:
        """Each is laid at the door of the nearest metadata file above it, if there is one."""
        by_folder = {file.folder: file for file in metadata}
        missed: dict[str, list[str]] = defaultdict(list)
        for image in images if by_folder else ():
            folder = image.folder
            while folder and folder not in by_folder:
                folder = folder.rpartition("/")[0]
            if folder in by_folder:
                missed[by_folder[folder].location].append(image.name)
        for path, names in missed.items():
            message = f"has no row for {count(len(names), 'image')}, such as {quote(names[0])}; {NEXT_SOURCE}"
            self._problems.warning(path, None, message)

    def _of_row(
        self, image: FolderFile, file: FolderFile, line: int | None, row: Mapping[str, Any], *, by_name: bool = False
    ) -> Photo:
        """JSON that is read only for its other fields gives way to a text file."""
        photo = self.photo(image)
        if by_name and self._field is None and photo.caption_files:
            self.rows.account(row, file.location, line)
        elif (caption := self.rows.take(row, file.location, line, by_name=by_name)) is not None:
            photo = Photo(image, (file,), caption)
        return replace(photo, row=(file, row)) if self._kept else photo

    def _json(self, file: FolderFile) -> Any:
        self.read[file] = stamp(file.location)
        return read_json(file.path, self._problems, self._encoding)
