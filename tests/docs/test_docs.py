"""If one of these fails after a change of wording, run `python -m tests.docs.examples`."""

import re

import pytest

from tests.code_coverage import documented
from tests.docs.examples import (
    PAGES,
    ROOT,
    in_a_copy_of,
    make_files,
    page_of_codes,
    rerun,
    with_reference,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    make_files(folder)
    return folder


def without_measurements(text):
    """Trained weights differ in their last digits from one machine to the next."""
    text = re.sub(r"(peak memory).*?\n\n", r"\1", text, flags=re.S)
    text = re.sub(r"0 to [\d.]+$", "0 to", text, flags=re.M)  # a chart's scale
    text = re.sub(r"(largest\s+gap\s+is).*?\n\n", r"\1", text, flags=re.S)
    return re.sub(r"\b\d+\.\d+(e[-+]\d+)?\b|#+( <- first)?$", "", text, flags=re.M).split()


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_print_what_they_show(files, page):
    text = (ROOT / page).read_text(encoding="utf-8")
    with in_a_copy_of(files):
        assert without_measurements(rerun(text)) == without_measurements(text)


def test_the_command_reference_is_the_help_text():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    assert with_reference(text).split() == text.split()


def test_the_page_of_codes_is_the_table():
    assert (ROOT / "docs" / "codes.md").read_text(encoding="utf-8") == page_of_codes()


def test_every_code_in_the_source_is_in_the_table():
    pattern = r"""(?:code=|Note\(\s*|explain\(\s*)"([a-z-]+)\""""
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "ckpttool").rglob("*.py"))
    codes = {code for source in sources for code in re.findall(pattern, source)}
    assert len(codes) > 50 and codes <= {code for _, code in documented()}


def test_every_step_that_json_can_list_is_documented():
    page = (ROOT / "docs" / "json.md").read_text(encoding="utf-8")
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "ckpttool").rglob("steps/*.py"))
    names = {name for source in sources for name in re.findall(r'^    name = "(.*)"', source, re.M)}
    # `average` and `validate` report no `weights`, and norms are folded only within a recipe.
    unlisted = {"average", "replace-buffers", "fold-norms"}
    assert {name for name in names if f"| `{name}` |" not in page} == unlisted


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
        for target, anchor in links:
            text = (page.parent / target if target else page).read_text("utf-8", "replace")
            titles = re.findall(r"^#+ (.*)", text, re.M)
            anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"
