"""A folder tree as records: which of its files are photos, what describes each, and how often it comes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from snugbatch.core.findings import DOUBTED, GUESSED, LEFT_OUT, UNREAD, Findings
from snugbatch.core.problems import DataError, count, quote
from snugbatch.dialects.photos.captions import NEXT_SOURCE, Captions, notes_beside
from snugbatch.dialects.photos.records import TIMES, caption_keys, is_pattern, path_beside, photo_weight
from snugbatch.dialects.photos.repeats import FolderRule, Folders, Repeats
from snugbatch.dialects.photos.rows import METADATA_NAMES, ImageFinder, Row, as_row, metadata_rows, read_json, rows_in
from snugbatch.dialects.pictures import IMAGE, TEXT, path_of
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.listing import Entry, ListedSource
from snugbatch.inputs.picture_folders import PHOTO_SUFFIXES, PictureFolder, stems
from snugbatch.inputs.records import Record, find_key, folded, list_keys
from snugbatch.inputs.sources import Inputs, Reading

_MASK = re.compile(r"(.+)[-_. ](masklabel|condlabel|mask)", re.IGNORECASE | re.DOTALL)


class PhotoFolder:
    """With `coco`, its photos are those that this file lists. `kept` says of each kept key whether it holds paths."""

    def __init__(
        self,
        folder: PictureFolder,
        coco: InputFile | None,
        reading: Reading,
        *,
        field: str | None,
        folders: Folders,
        kept: Mapping[str, bool],
    ) -> None:
        self._folder, self._coco, self._reading, self._field = folder, coco, reading, field
        self._caption_keys = tuple(map(folded, caption_keys(field)))
        self._patterns = list(filter(is_pattern, kept))
        self._path_keys = [key for key, takes_paths in kept.items() if takes_paths and not is_pattern(key)]
        self._keeps_columns = len(self._patterns) < len(kept)
        self.repeats = Repeats(folder, folders, reading.encoding)
        self._notes = notes_beside(folder)
        self._metadata = [] if coco else folder.called(*METADATA_NAMES)
        self._json = {} if coco else folder.by_stem(".json")

    def inputs(self) -> Inputs:
        """Nothing is read until they are opened."""
        folder = self._folder
        jsons = self._json.values() if any(map(self._looks_in_json, folder.images)) else ()
        paths = chain(folder.images, *self._notes.values(), self._metadata, jsons, self.repeats.multipliers.values())
        files = [*filter(None, [self._coco]), *folder.files(paths)]
        whole = InputFile(folder.root, portable_name(folder.root.name))
        source = ListedSource(whole, self._reading, self._entries, self._weight, name=lambda entry: entry.record[IMAGE])
        return Inputs(files, lambda: [source], folder.root)

    def _weight(self, entry: Entry) -> float:
        return photo_weight(self._folder.size(entry.record[IMAGE]))

    def _entries(self, found: Findings) -> Iterator[Entry]:
        """A photo comes once for each row that describes it, and once if none does."""
        photos = self._in_folder(found) if self._coco is None else self._in_coco(self._coco, found)
        rules: dict[str, FolderRule] = {}
        captions, images = Captions(self._folder, self._reading.encoding, found), set(self._folder.images)
        for photo in sorted(photos.keys() - self._folder.left_out, key=portable_name):
            file, parent = self._folder.file(photo), photo.rpartition("/")[0]
            if parent not in rules:
                rules[parent] = self.repeats.rule_for(photo, found)
            rule, notes = rules[parent], self._notes.get(photo, ())
            if not rule.times:
                found.tally(LEFT_OUT, "a photo that comes 0 times", file.name, None)
                continue
            if not photos[photo]:
                yield Entry(file, 0, {IMAGE: photo, TIMES: rule.times, TEXT: captions.of(photo, notes, rule.caption)})
            for row in photos[photo]:
                record = {**self._columns(row), IMAGE: photo, TIMES: rule.times}
                if self._gives_caption(row, bool(notes), found):
                    captions.count_row(row.entry.file)
                else:
                    record[TEXT] = captions.of(photo, notes, rule.caption)
                entry = row.entry._replace(record=record)
                # What is not among the images is most likely missing, and then the row is the place to mend.
                yield entry._replace(file=file, line=0) if photo in images else entry
        captions.report(chain.from_iterable(self._notes.values()))

    def _columns(self, row: Row) -> dict[str, Any]:
        """A row's columns, with the paths of kept fields made to start at the root."""
        columns = dict(row.entry.record)
        for key in filter(None, (find_key(columns, wanted) for wanted in self._path_keys)):
            if isinstance(columns[key], str) and (path := path_of(columns[key]).strip()):
                columns[key] = self._folder.find(path, row.start)
        return columns

    def _has_caption(self, columns: Mapping[str, Any]) -> bool:
        return Record(self._reading.edits.preview(columns)).first(*self._caption_keys) is not None

    def _gives_caption(self, row: Row, has_notes: bool, found: Findings) -> bool:
        if row.gives_way and has_notes:
            return False
        file, line, columns, *_ = row.entry
        if not (has_caption := self._has_caption(columns)):
            lack = f"no {quote(caption_keys(self._field)[0])} in {{n row}} (found: {{first}})"
            message = f"{lack}; name the captions with --field (field=), or else {NEXT_SOURCE}"
            found.tally(DOUBTED, message, file.name, line or None, example=list_keys(columns))
        return has_caption

    def _in_folder(self, found: Findings) -> dict[str, Sequence[Row]]:
        """The photos with their rows: those that metadata lists, and the others that are no masks."""
        folder = self._folder
        rows = metadata_rows(folder, self._metadata, self._reading, found)
        taken = {folder.find(path_beside(image, pattern)) for pattern in self._patterns for image in folder.images}
        for columns in map(self._columns, chain(*rows.values())) if self._path_keys else ():
            taken.update(path_of(columns.get(find_key(columns, key) or key)) for key in self._path_keys)
        others = (image for image in folder.images if image not in rows and image not in taken)
        unlisted = [image for image in others if self._is_photo(image, found)]
        rows |= self._in_json(unlisted, found) if self._json else {}

        described = tuple(posixpath.join(posixpath.dirname(path), "") for path in self._metadata)
        for image in (image for image in unlisted if image.startswith(described) and image not in rows):
            message = f"the metadata has no row for {{n image}}, such as {{first}}; {NEXT_SOURCE}"
            found.tally(DOUBTED, message, folder.file(image).name, None, example=quote(image))
        return {**dict.fromkeys(unlisted, ()), **rows}

    def _is_photo(self, image: str, found: Findings) -> bool:
        """Count and report the images that are not."""
        if not image.lower().endswith(PHOTO_SUFFIXES):
            reason = "an image with another extension"
            fix = f"to use them, convert them or list them in a {METADATA_NAMES[0]}"
            message = f"passed over {{n image}} with another extension, such as {{first}}; {fix}"
        elif pattern := self._mask_pattern(image):
            reason = "a mask, not a photo"
            fix = f"keep={{'mask': fields.Image({pattern!r})}} (--keep 'mask=image,key={pattern}')"
            message = f"left out {{n mask}} like this one; to have each beside its photo, pass {fix}"
            found.tally(GUESSED, reason, self._folder.file(image).name, None)
        else:
            return True
        found.tally(LEFT_OUT, reason, self._folder.file(image).name, None)
        found.tally(DOUBTED, message, self._folder.file(image).name, None, example=quote(image))
        return False

    def _mask_pattern(self, image: str) -> str | None:
        """The pattern that would keep a mask. `face_mask.jpg` is none if it has a caption, or no `face` beside it."""
        stem = stems(image)[1]
        mask = stem[-5:].lower().endswith(("mask", "label")) and _MASK.fullmatch(stem)
        if not mask or (mask[2].lower() == "mask" and (image in self._notes or mask[1] not in self._stems)):
            return None
        start = "{name}" if mask[1].lower().endswith(PHOTO_SUFFIXES) else "{stem}"
        return f"{start}{stem.removeprefix(mask[1])}.{image.rpartition('.')[2]}"

    @cached_property
    def _stems(self) -> set[str]:
        return {stem for image in self._folder.images for stem in stems(image)}

    def _looks_in_json(self, photo: str) -> bool:
        return photo not in self._notes or self._field is not None or self._keeps_columns

    def _in_json(self, photos: Sequence[str], found: Findings) -> dict[str, list[Row]]:
        """The rows from `NAME.json` beside a photo, or else from any JSON file that names it."""
        unclaimed, rows, wanted = dict(self._json), defaultdict(list), set()
        for photo in photos:
            whole, stem = stems(photo)
            own = unclaimed.pop(whole, None) or unclaimed.pop(stem, None)
            if not self._looks_in_json(photo):
                if own:
                    found.tally(UNREAD, "*.json", self._folder.file(own).name, None)
            elif own and isinstance(value := self._parsed(own, found), dict | str):
                rows[photo].append(self._json_row(own, as_row(value)))
            else:
                wanted.add(photo)
        if not wanted or not unclaimed:
            return rows

        finder = ImageFinder(self._folder.ending_in(*PHOTO_SUFFIXES))
        for path in unclaimed.values():
            matches = [(finder.find(row.get("file_name"), path), row) for row in rows_in(self._parsed(path, found))]
            for photo, columns in ((fits[0], row) for fits, row in matches if len(fits) == 1 and fits[0] in wanted):
                if self._has_caption(columns) or (self._keeps_columns and photo not in rows):
                    rows[photo].append(self._json_row(path, columns))
            lost = [row.get("file_name") for fits, row in matches if len(fits) != 1]
            if 0 < len(lost) < len(matches):
                which = f"{count(len(lost), 'row')} whose image is missing or in several folders"
                found.problems.warning(
                    self._folder.file(path).name, None, f"passed over {which}, such as {quote(lost[0])}"
                )
        return rows

    def _parsed(self, path: str, found: Findings) -> Any:
        return read_json(self._folder.file(path), self._reading.encoding, found)

    def _json_row(self, path: str, columns: dict[str, Any]) -> Row:
        return Row(Entry(self._folder.file(path), 0, columns), posixpath.dirname(path), gives_way=self._field is None)

    def _in_coco(self, coco: InputFile, found: Findings) -> Mapping[str, Sequence[Row]]:
        finder, rows = ImageFinder(self._folder.images), defaultdict(list)
        if not (listed := list(rows_in(read_json(coco, self._reading.encoding, found)))):
            fault = "none of its annotations has a caption; give COCO's captions file"
            raise DataError.at(coco.location or coco.name, None, fault)
        for columns in listed:
            if len(fits := finder.find(columns.get("file_name"), coco.name)) == 1:
                rows[fits[0]].append(Row(Entry(coco, 0, columns)))
            else:
                fault = f"{quote(columns.get('file_name'))} is {f'in {len(fits)} folders' if fits else 'missing'}"
                found.problems.error(coco.name, None, f"the image {fault}; give its folder as --root (root=)")
        return rows
