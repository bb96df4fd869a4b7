"""The rules of the source's layout that import-linter cannot state."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import ckpttool
from ckpttool._base.options import SETTINGS, flag
from ckpttool._cli.commands import cli
from ckpttool._cli.manual import COMMANDS

ROOT = Path(ckpttool.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}


def test_no_modules_import_each_other_in_a_circle():
    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))

    graph = {name: TREES.keys() & set(imported(tree)) for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_folder_has_much_more_than_a_dozen_files():
    folders = [name.rpartition(".")[0] for name in TREES]
    assert {folder for folder in folders if folders.count(folder) > 14} == set()


def strings_of(tree):
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (
        n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in docstrings
    )
    return [node.value for node in constants if isinstance(node.value, str)]


def test_no_message_spells_a_flag_or_a_command_itself():
    """A Python caller could not paste it. `phrase` and `command` word both for each reader."""
    spelling = re.compile(rf"(?<![\w-])--(?!json|nproc)[a-z]|ckpttool ({'|'.join(COMMANDS)})\b")
    own_words = ("ckpttool._cli", "ckpttool._base.options", "ckpttool._base.codes")
    trees = (tree for name, tree in TREES.items() if not name.startswith(own_words))
    assert {text for tree in trees for text in strings_of(tree) if spelling.search(text)} == set()


def test_every_option_that_a_message_names_exists():
    calls = [n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.Call)]

    def first_arguments(*functions):
        own = (call.args[0] for call in calls if getattr(call.func, "id", "") in functions)
        return [one.value for one in own if isinstance(one, ast.Constant)]

    named = {name for one in first_arguments("phrase") for name in re.findall(r"{(\w+)}", one)}
    named |= {*first_arguments("option", "Option", "named", "command")}
    assert len(named) > 30 and named <= {*SETTINGS, *COMMANDS}


def test_every_option_is_a_flag_of_its_home():
    for name, setting in SETTINGS.items():
        command = cli.get_command(click.Context(cli), setting.home)
        assert any(flag(name) in option.opts for option in command.params), name


@pytest.mark.parametrize("command", ["inspect", "fix"])
def test_a_command_imports_only_what_it_needs(net, save, command):
    code = (
        "import sys; from ckpttool._cli.commands import run; run(sys.argv[1:]); "
        "print(*{'ckpttool._diff', 'ckpttool._fit', 'numpy', 'torch'} & sys.modules.keys())"
    )
    arguments = [sys.executable, "-c", code, command, save(net.state_dict()), "--quiet"]
    assert subprocess.check_output(arguments, text=True).split() == []


def test_a_diff_imports_no_writer(net, save):
    code = (
        "import sys, ckpttool; ckpttool.diff(sys.argv[1], sys.argv[1]); "
        "print(*(name for name in sys.modules if name.endswith('.writer')))"
    )
    arguments = [sys.executable, "-c", code, save(net.state_dict())]
    assert subprocess.check_output(arguments, text=True).split() == []


def test_no_public_class_name_means_two_things():
    classes = (node for tree in TREES.values() for node in tree.body if type(node) is ast.ClassDef)
    names = [node.name for node in classes if not node.name.startswith("_")]
    assert {name for name in names if names.count(name) > 1} == set()
