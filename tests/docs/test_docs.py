"""If one of these fails after a change of wording, run `python -m tests.docs.examples`."""

import re

import pytest

from tests.code_coverage import documented
from tests.docs.examples import PAGES, ROOT, in_a_copy_of, make_files, rerun, with_reference


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    make_files(folder)
    return folder


def without_measurements(text):
    """Trained weights differ in their last digits from one machine to the next."""
    text = re.sub(r"(largest\s+gap\s+is).*?\n\n", r"\1", text, flags=re.S)
    return re.sub(r"\b\d+\.\d+(e-\d+)?\b|#+$", "", text, flags=re.M).split()


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_print_what_they_show(files, page):
    text = (ROOT / page).read_text(encoding="utf-8")
    with in_a_copy_of(files):
        assert without_measurements(rerun(text)) == without_measurements(text)


def test_the_command_reference_is_the_help_text():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    assert with_reference(text).split() == text.split()


def test_every_code_is_documented():
    pattern = r"""(?:code=|Note\(\s*|explain\(\s*)"([a-z-]+)\""""
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "ckpttool").rglob("*.py"))
    codes = {code for source in sources for code in re.findall(pattern, source)}
    documented = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("json.md", "validation.md")
    )
    assert len(codes) > 50
    assert {code for code in codes if f"`{code}`" not in documented} == set()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_documented_code_is_named_in_a_test():
    tests = "".join(
        path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py")
    )
    tests += (ROOT / "tests" / "validate" / "hazard_models.py").read_text(encoding="utf-8")
    assert len(documented()) > 100
    assert {code for _, code in documented() if f'"{code}"' not in tests} == set()
