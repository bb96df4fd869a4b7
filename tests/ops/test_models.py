"""Building the target that `--model` names."""

import pytest
import torch
from torch import nn

MODELS = """\
import torch
from torch import nn

print("importing")

def build(width=2, name="fc"):
    print("building")
    return nn.ModuleDict({name: nn.Linear(2, width)})

def huge():
    return nn.Linear(1 << 20, 1 << 20, bias=False)

def huge_with_item():
    model = nn.Linear(1 << 14, int(torch.tensor(1 << 14).item()), bias=False)
    model.twin = model.weight
    return model

def reads_its_weights():
    model = build()
    model.scale = model.fc.weight.sum().item()
    return model

def broken():
    raise ValueError("no such width")

def not_a_model():
    return 3
"""


@pytest.fixture(autouse=True)
def project(tmp_path, save):
    (tmp_path / "net.py").write_text(MODELS)
    (tmp_path / "typo.py").write_text("def build(:\n")
    (tmp_path / "script.py").write_text("import sys\nsys.exit(3)\n")
    save(nn.ModuleDict({"out": nn.Linear(2, 5)}).state_dict())


@pytest.mark.parametrize("spec", ["net.py:build", "net:build"])
def test_arguments_are_literals_or_strings_and_prints_go_to_stderr(run_process, spec):
    arguments = "--model-arg", "width=5", "--model-arg", "name=out"
    result = run_process("diff", "a.pth", "--model", spec, *arguments, "--json")
    assert result.json["ok"] and result.stderr.split() == ["importing", "building"]


def test_a_target_takes_no_memory(run_cli):
    changes = run_cli("diff", "a.pth", "--model", "net.py:huge", "--json", expect=1).json["result"][
        "changes"
    ]
    assert changes[-1]["b"]["shape"] == [1 << 20, 1 << 20]


def test_constructors_that_need_real_values_still_work(run_cli, save):
    save({"weight": torch.ones(1).expand(1 << 14, 1 << 14)})
    assert (
        "tie-filled" in run_cli("diff", "a.pth", "--model", "net.py:huge_with_item", "--json").codes
    )
    save(nn.ModuleDict({"fc": nn.Linear(2, 2)}).state_dict())
    run_cli("diff", "a.pth", "--model", "net.py:reads_its_weights")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["net"], "is not a SPEC"),
        (["net.py"], "defines no nn.Module"),
        (["gone.py:build"], "no such file"),
        (["no_such_module:build"], "No module named 'no_such_module'"),
        (["net.py:biuld"], "did you mean build?"),
        (["net.py:build", "--model-arg", "depth=3"], "unexpected keyword argument 'depth'"),
        (["net.py:build", "--model-arg", "depth"], "NAME=VALUE"),
        (["net.py:not_a_model"], "not an nn.Module"),
        (["net.py:broken"], "ValueError: no such width ({}/net.py:24)"),
        (["typo.py:build"], "{}/typo.py:1"),
        (["script.py:build"], "__main__"),
    ],
)
def test_a_bad_model_gives_the_users_own_error(run_cli, tmp_path, arguments, words):
    assert words.format(tmp_path) in run_cli("diff", "a.pth", "--model", *arguments, expect=2).said


TYPED = {
    "false": False, "FALSE": False, "True": True, "true": True, "none": None, "NULL": None,
    "'false'": "false", '"none"': "none", "[true, False]": [True, False], " false": False,
    "{'bias': false}": {"bias": False}, "falsehood": "falsehood", "a b": "a b", "": "", "2": 2,
}  # fmt: skip


def test_arguments_as_people_type_them(save, run_cli, tmp_path):
    (tmp_path / "typed.py").write_text(
        "import torch\ndef net(**given):\n"
        f"    assert [*map(repr, given.values())] == {[*map(repr, TYPED.values())]}, given\n"
        "    return torch.nn.Linear(2, 2)"
    )
    flags = [word for n, text in enumerate(TYPED) for word in ("--model-arg", f"a{n}={text}")]
    path = save(torch.nn.Linear(2, 2).state_dict())
    assert run_cli("diff", path, "--model", "typed.py:net", *flags, "--json").codes == []


def test_a_factory_that_loads_weights_brings_no_warnings(save, run_process, tmp_path):
    path = save(nn.Linear(2, 2).state_dict())
    (tmp_path / "loads.py").write_text(
        "import torch\n"
        "def build():\n"
        "    model = torch.nn.Linear(2, 2)\n"
        "    model.load_state_dict(torch.load('a.pth', weights_only=True))\n"
        "    return model\n"
    )
    assert "meta" not in run_process("diff", path, "--model", "loads:build").stderr


def test_a_constructor_that_assigns_weight_data(run_cli, tmp_path):
    (tmp_path / "assigns.py").write_text(
        "import torch\n"
        "def build():\n"
        "    model = torch.nn.ModuleDict({'out': torch.nn.Linear(2, 5)})\n"
        "    model.out.weight.data = torch.ones(5, 2, device='cpu')\n"
        "    return model\n"
    )
    run_cli("diff", "a.pth", "--model", "assigns.py:build")


@pytest.mark.parametrize("package", ["research", "json", "my-project"])
@pytest.mark.parametrize("has_init", [True, False])
def test_a_file_with_relative_imports(run_process, tmp_path, package, has_init):
    (folder := tmp_path / "code" / package / "nets").mkdir(parents=True)
    (folder.parent / "sizes.py").write_text("WIDTH = 5\n")
    (folder / "blocks.py").write_text("from torch.nn import Linear, ModuleDict\n")
    (folder / "net.py").write_text(
        "from . import blocks\nfrom ..sizes import WIDTH\n"
        "def build(): return blocks.ModuleDict({'out': blocks.Linear(2, WIDTH)})\n"
    )
    for place in (folder, folder.parent) if has_init else ():
        (place / "__init__.py").touch()
    run_process("diff", "a.pth", "--model", f"code/{package}/nets/net.py:build")


@pytest.mark.parametrize(
    "command",
    [
        "fix in.pth --model repo/net.py:Net",
        "fix in.pth --model repo.net:Net",
        "validate in.pth --model repo/net.py:Net --data data.py:data --device cpu --update-bn",
        "validate in.pth --model repo.net:Net --data data:data --device cpu,cpu --update-bn",
    ],
)
def test_paths_keep_their_meaning_when_user_code_changes_directory(
    save, run_process, tmp_path, command
):
    moves = f"import os, torch\nos.chdir({str(tmp_path / 'repo')!r})\n"
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "net.py").write_text(moves + "def Net(): return torch.nn.BatchNorm1d(2)")
    (tmp_path / "data.py").write_text(moves + "def data(): return [torch.eye(2)] * 2")
    (tmp_path / "repo" / "out.pth").write_text("precious")
    save(nn.BatchNorm1d(2).state_dict(), "in.pth")

    run_process(*command.split(), "-o", "out.pth", "--force")

    assert (tmp_path / "repo" / "out.pth").read_text() == "precious"
    nn.BatchNorm1d(2).load_state_dict(torch.load(tmp_path / "out.pth", weights_only=True))
