"""The code in the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import effpath
from effpath.walk.rules import RULES
from effpath.walk.rules.custom import USER_RULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RESULTS = sorted((ROOT / "experiments" / "results").glob("*.md"))
OTHER_PAGES = [ROOT / folder / "README.md" for folder in ("data", "experiments", "experiments/golden")]


def code(page):
    """The page with everything but its Python blocks blanked, so that a traceback has the page's line numbers."""
    text, kept = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        kept += "\n" * (text.count("\n", 0, block.start(1)) - kept.count("\n")) + block[1]
    return kept


def setup_of(page):
    """The quick start's block that trains a model, for the pages that say they use it."""
    if "(quickstart.md#use-your-own-model)" not in page.read_text(encoding="utf-8"):
        return ""
    quick_start = (ROOT / "docs" / "quickstart.md").read_text(encoding="utf-8")
    return re.search(r"## Use your own model.*?```python\n(.*?)```", quick_start, re.DOTALL)[1]


@pytest.mark.filterwarnings("ignore:.*no correctly predicted")
@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(USER_RULES.clear)
    names = {"__name__": "docs"}
    exec(setup_of(page), names)
    exec(compile(code(page), str(page), "exec"), names)


@pytest.mark.parametrize(
    "page", [*PAGES, *RESULTS, *OTHER_PAGES], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "index, pages", [("README.md", PAGES[1:]), ("experiments/README.md", RESULTS)], ids=["manual", "results"]
)
def test_every_page_is_in_its_index(index, pages):
    text = (ROOT / index).read_text(encoding="utf-8")
    assert [page.name for page in pages if f"({page.parent.name}/{page.name})" not in text] == []


def test_the_reference_has_every_export_and_the_format_every_step():
    reference, layout = (
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "format.md")
    )
    assert [
        name for name in effpath.__all__ if f"`{name}" not in reference or not getattr(effpath, name).__doc__
    ] == []
    assert [kind for kind in RULES if f"`{kind}`" not in layout] == []
