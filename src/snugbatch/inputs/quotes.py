"""Whether the quotes round the cells of a TSV file may have been text, which reading it takes off."""

import re
from dataclasses import dataclass

from snugbatch.core.problems import count

_QUOTED_CELL = re.compile(rb'\t"((?:[^"]++|"")*+)"')
_KEEP_THEM = 'to keep them, write "Yes" as """Yes""", or use JSON Lines'


@dataclass
class QuotedCells:
    """How many cells lost their quotes, out `of` all that were read."""

    count: int = 0
    of: int = 0
    first_line: int | None = None
    #: A quote where a spreadsheet leaves none: within a bare cell, or round one that needs no quotes.
    _met_typed: bool = False
    #: A cell that hardly anyone types, such as one with a whole quotation in doubled quotes.
    _met_saved: bool = False

    def note(self, line: int, rows: bytes, quoted: int | None = None) -> None:
        """Whole rows from `line` on, of which so many cells are `quoted`: by default, all that start with a quote."""
        cells = b"\t" + rows.replace(b"\n", b"\t")
        self.count += cells.count(b'\t"') if quoted is None else quoted
        if self.count and self.first_line is None:
            self.first_line = line + rows.count(b"\n", 0, cells.find(b'\t"'))
        if not self._met_typed:
            texts = _QUOTED_CELL.findall(cells)
            is_needless = any(text and b'"' not in text and b"\t" not in text for text in texts)
            self._met_typed = is_needless or cells.count(b'"') > sum(text.count(b'"') + 2 for text in texts)
            self._met_saved = self._met_saved or any(text.count(b'""') % 2 == 0 for text in texts)

    @property
    def are_few(self) -> bool:
        """Unquoted text may have a cell in quotes by right. Where most cells have them, a program put them."""
        return 0 < 2 * self.count < self.of

    def warning(self, fix: str = _KEEP_THEM) -> str | None:
        """What to tell the user, unless the file is plainly a program's."""
        if not self.are_few or (self._met_saved and not self._met_typed):
            return None
        taken = f"{count(self.count, 'cell')}, the first on line {self.first_line}"
        return f"took the quotes off {taken}, as a spreadsheet would; {fix}"
