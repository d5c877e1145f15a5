"""The docs' examples run, their links lead somewhere, and their figures are there.

A page's `python` blocks, and the `snugbatch` lines of its `sh` blocks, run in order in one fresh folder. If the page
needs files, `tests/doc_files/<page>.py` makes them in `prepare(folder)`.
"""

import re
import shlex
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text("utf-8")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(text_of(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    if find_spec(files := f"tests.doc_files.{page.stem.lower().replace('-', '_')}"):
        import_module(files).prepare(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text := text_of(page)):
        if block[1] == "python":
            blank_lines = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback gives the page's line
            exec(compile(blank_lines + block[2], str(page), "exec"), namespace)
            continue
        for line in block[2].replace("\\\n", " ").splitlines():
            if line.startswith("snugbatch "):
                ran = cli(*shlex.split(line, comments=True)[1:])
                assert ran.status == 0, f"{line}\n{ran.err}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples/README.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", text_of(page), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def test_each_benchmark_has_its_table_once():
    tables = re.findall(r"<!-- benchmark: (\S+) -->(.*?)<!-- end -->", "".join(map(text_of, PAGES)), re.DOTALL)
    assert len(tables) == len(dict(tables)) > 0
    assert [name for name, table in tables if "|" not in table] == []


def test_figures_stand_on_one_page():
    assert [page.name for page in PAGES if "<!-- benchmark:" in text_of(page)] == ["benchmarks.md"]


def test_the_reference_has_every_name_and_flag():
    interface = text_of(ROOT / "tests/fixtures/public_interface.txt")
    pinned = re.findall(r"^sb\.\w+|^snugbatch(?: [a-z]+)* -[\w-]+|^snugbatch\.[a-z.]+\.\w+(?=\(\))", interface, re.M)
    names = {re.sub(r"^snugbatch.*[ .]", "", name) for name in pinned}
    assert {"sb.Loader", "--pack", "Trainer"} <= names
    assert names - set(re.findall(r"[\w.-]+", text_of(ROOT / "docs/reference.md"))) == set()
