import fnmatch
import shutil
import subprocess

import pytest

from ckpttool._base.keys import folded, globs_for
from ckpttool._base.text import shell_word, table


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ([f"layers.{n}.w" for n in range(32)], ["layers.{0..31}.w"]),
        (["a.0", "a.2", "a.3", "b"], ["a.{0,2..3}", "b"]),
        (["a.0.0", "a.0.1", "a.1.0", "a.1.1"], ["a.{0..1}.{0..1}"]),
        (["a.0.0", "a.0.1", "a.1.0"], ["a.0.{0..1}", "a.1.0"]),
    ],
)
def test_a_folded_label_stands_for_exactly_its_keys(keys, labels):
    assert folded(keys) == labels


@pytest.mark.parametrize("chosen", [["a.b.w", "a.b.v"], ["a.c.w"], ["x[0].*", "ops", "a.ops"]])
def test_suggested_globs_match_their_keys_and_no_other(chosen):
    keys = ["a.b.w", "a.b.v", "a.c.w", "a.c.v", "x[0].*", "x[0].y", "ops", "a.ops", "a.flops"]
    globs = globs_for(chosen, keys)
    assert {key for key in keys for glob in globs if fnmatch.fnmatchcase(key, glob)} == set(chosen)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("word", ["", "a b", "it's", "$(id)`id`!", "a\nb\x1b[2J'\\", "é\u202e"])
def test_a_shell_gives_a_quoted_word_back(word):
    assert shell_word(word).isprintable()
    echoed = subprocess.run(["bash", "-c", f"printf %s {shell_word(word)}"], capture_output=True)
    assert echoed.stdout == word.encode()


def test_a_cell_stays_the_text_that_it_was():
    rows = [("1e5", "007"), ("0.10", "1,200"), ("\x01", "nan"), ("a\n\x1b[2J", "")]
    assert table(rows, ("key", "n"), "lr") == [
        "key             n",
        "----------  -----",
        "1e5           007",
        "0.10        1,200",
        r"\x01          nan",
        r"a\n\x1b[2J",
    ]
