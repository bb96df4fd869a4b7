"""`timm:NAME` and `hf:FOLDER`, as far as they need neither library."""

import importlib.util
import sys

import pytest
from torch import nn

BUILD = "from torch import nn\ndef build(): return nn.Linear(2, 2)\n"


@pytest.fixture(autouse=True)
def own_modules_forgotten(monkeypatch):
    for name in ("hf", "timm"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    yield
    for name in ("hf", "timm"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("library", ["hf", "timm"])
def test_a_spec_that_names_a_real_callable_keeps_its_meaning(run_cli, save, tmp_path, library):
    (tmp_path / f"{library}.py").write_text(BUILD)
    (tmp_path / "build").mkdir()
    (tmp_path / "build" / "config.json").write_text('{"model_type": "bert"}')
    run_cli("diff", save(nn.Linear(2, 2).state_dict()), "--model", f"{library}:build")


@pytest.mark.parametrize("config", [None, "", "[1]", "{", "[" * 100_000], ids=lambda c: str(c)[:4])
def test_a_folder_needs_a_config(refusal, save, tmp_path, config):
    (tmp_path / "folder").mkdir()
    if config is not None:
        (tmp_path / "folder" / "config.json").write_text(config)
    assert (
        refusal("diff", save(nn.Linear(2, 2).state_dict()), "--model", "hf:folder") == "bad-model"
    )


@pytest.mark.parametrize(("spec", "library"), [("timm:resnet18", "timm"), ("hf:.", "transformers")])
def test_an_absent_library_is_named(run_cli, tmp_path, spec, library):
    if importlib.util.find_spec(library):
        pytest.skip(f"{library} is installed")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    error = run_cli("validate", "--model", spec, "--json", expect=2).json["error"]
    assert error["code"] == "bad-model" and library in error["hint"]
