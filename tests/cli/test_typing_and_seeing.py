"""The spellings that people type, and what reports and hints show them."""

import html.parser
import os
import re
import shlex

import click
import pytest
import torch
from torch import nn

import ckpttool
from ckpttool._base.values import sizes_in
from ckpttool._cli.commands import cli
from ckpttool._run.job import Device
from ckpttool._run.workers import devices
from tests.models import Net, trained
from tests.oracle import assert_identical, pasted, stock_load

MODEL = "--model", "tests.models:Net"


@pytest.mark.parametrize(
    "text",
    [
        "1,3,8",
        "1x3x8",
        "1X3X8",
        "1 x 3 x 8",
        "1\u00d73\u00d78",
        "(1, 3, 8)",
        "[1,3,8,]",
        "1 3 8",
        "torch.Size([1, 3, 8])",
    ],
)
def test_shapes(text):
    assert sizes_in(text) == (1, 3, 8)


@pytest.mark.parametrize("text", ["", "()", "(1,3", "1,,3", "1x", "0x3", "-1,3", "1.5", "\u0663"])
def test_what_is_no_shape(text):
    assert sizes_in(text) is None


@pytest.mark.parametrize(
    "spec", ["typed.py", "typed.Small", "typed.py:Small", "tests.models.Net", "~/typed.py"]
)
def test_specs(run_cli, tmp_path, monkeypatch, spec):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "typed.py").write_text(
        "from tests.models import Net\nclass Small(Net): pass\nAlias = Small"
    )
    run_cli("validate", f"--model={spec}", "--input-shape", "(2, 3, 8, 8)", "--input-dtype", "fp32")


def test_a_file_with_two_classes_needs_a_name(run_cli, tmp_path, save, net):
    (tmp_path / "two.py").write_text(
        "import tests.models as m\nclass Part(m.Gain): pass\nclass Whole(m.Net): pass"
    )
    error = run_cli("diff", save(net.state_dict()), "--model", "two.py", "--json", expect=2).json[
        "error"
    ]
    assert error["code"] == "bad-model"
    run_cli("diff", "a.pth", *pasted(error["hint"], "--model", 1))


def test_a_bare_number_is_a_card(monkeypatch):
    cards = [Device(f"cuda:{n}", f"GPU-{n}") for n in range(3)]
    monkeypatch.setattr(devices, "survey", lambda: devices.FoundGpus(cards))
    assert list(devices.choose("2, 0", None)[0]) == [cards[2], cards[0]]


def test_outputs(save, net, run_cli, refusal, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save(net.state_dict())
    run_cli("convert", "a.pth", "--output=~/x.pth")
    assert_identical(stock_load(tmp_path / "home/x.pth"), net.state_dict())
    for command in (
        "fix a.pth -o -", "convert a.pth -", "average a.pth a.pth -o -", "convert a.pth",
        "convert a.pth b -o c", "diff a.pth a.pth --save-recipe -",
    ):  # fmt: skip
        assert refusal(*command.split()) == "usage"
    assert {path.name for path in tmp_path.iterdir()} == {"a.pth", "home"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("order", [1, -1])
def test_ignore_dtype(save, run_cli, dtype, order):
    full = {"w": torch.randn(50_000) * torch.logspace(-12, 3, 50_000), "n": torch.tensor(3)}
    half = {**full, "w": full["w"].to(dtype)}
    files = [save(half, "half.pth"), save(full, "full.pth")][::order]
    flags = pasted(run_cli("diff", *files, expect=1).stdout, "--ignore-dtype", 4)
    assert run_cli("diff", *files, *flags, "--json").codes == ["dtypes-ignored"]
    run_cli("diff", *files, *flags[1:], expect=1)
    run_cli("diff", *files, "--ignore-dtype", expect=1)
    half["w"][-1] *= 1.02
    save(half, "half.pth")
    changes = run_cli("diff", *files, *flags, "--json", expect=1).json["result"]["changes"]
    assert [(change["key"], change["kind"]) for change in changes] == [("w", "value")]


def test_the_largest_gap_is_of_what_was_learnt_and_the_chart_has_a_scale(save, net, run_cli):
    save(net.state_dict(), "b.pth")
    with torch.no_grad():
        net.norm.num_batches_tracked += 500
        net.norm.running_var *= 1.001
        net.head.weight *= 1.0001
    said = run_cli("diff", save(net.state_dict()), "b.pth", expect=1).said
    assert re.search(r"largest gap is \S+ in head\.weight", said)
    assert float(re.search(r"0 to (\S+)", said)[1]) <= 0.002


def test_long_names_stay_whole(save, run_cli):
    long, weight = "a_very_long_name_" * 9, torch.ones(2, 2)
    save(
        {f"{long}model": {f"{long}.weight": weight, f"out{long}.weight": weight}, f"{long}epoch": 3}
    )
    text = run_cli("inspect", "a.pth").stdout
    assert f"\n{long}epoch " in text and f"tied: {long}.weight = out{long}.weight\n" in text


def test_the_hint_for_batchnorm_can_be_pasted(save, run_cli, tmp_path):
    save({"model": trained().state_dict(), "the ema": Net(classes=5).state_dict()}, "my run.pth")
    (tmp_path / "your_data.py").write_text(
        "import torch\ndef loader(): return [torch.randn(8, 3, 8, 8) + 3]"
    )
    given = "my run.pth", "--select", "the ema", *MODEL, "--model-arg", "classes=5"
    notes = run_cli("fix", *given, "--json").json["notes"]
    (hint,) = (note["hint"] for note in notes if note["code"] == "bn-never-updated")
    run_cli(*shlex.split(hint)[1:])
    assert stock_load(tmp_path / "my run.bn.pth")["norm.running_mean"].abs().max() > 0.1


@pytest.mark.parametrize("command", ["diff", "fix", "validate"])
def test_the_hint_for_auto_can_be_pasted(save, net, run_cli, tmp_path, command):
    state = {key.replace("blocks", "features"): value for key, value in net.state_dict().items()}
    save({"model": state, "ema": {key: value * 2 for key, value in state.items()}}, "my run.pth")
    text = run_cli(command, "my run.pth", "--select", "model", *MODEL, expect=1).stdout
    run_cli(*shlex.split(re.search(r"`ckpttool (fix .*?)`", text)[1]))
    assert_identical(stock_load(tmp_path / "my run.fixed.pth"), net.state_dict())


@pytest.mark.parametrize("command", ["fix", "validate", "inspect", "convert", "history"])
def test_hints_name_only_the_commands_own_flags(save, run_cli, command):
    state = {key: value for key, value in Net(classes=7).state_dict().items() if "bias" not in key}
    state |= {
        "position_ids": torch.arange(4),
        "total_ops": torch.zeros(1),
        "x.weight": torch.ones(3),
    }
    state |= {f"y.{name}": torch.ones(2, 1) for name in ("weight_g", "weight_v", "gamma", "beta")}
    state["stem.weight"], state["norm.weight"] = torch.ones(6, 1, 3, 3), torch.ones(6).half()
    state["features.0.0.weight"] = state.pop("blocks.0.0.weight")
    save({f"module.module.{key}": value for key, value in state.items()})
    more = {"fix": MODEL, "validate": MODEL, "convert": ["b.pth"]}.get(command, [])
    said = run_cli(command, "a.pth", *more, expect=None).stdout
    own = {name for one in cli.get_command(click.Context(cli), command).params for name in one.opts}
    prose = re.sub(r"with `ckpttool \w+`:.*(\n  +.*)*|`[^`]*`|ckpttool \w+ .*", "", said)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", prose)) <= own
    assert "--all" not in said and not re.search(r"\b(FILE|SPEC)\b", said)


def test_notebooks_show_text_from_files_as_text():
    name = "<img src=x onerror=alert(1)>&amp;</pre>"
    a, b = (nn.Sequential() for _ in range(2))
    for model in (a, b):
        model.add_module(name, nn.Linear(2, 2))
    a.add_module("unused", nn.Identity())
    a.unused.add_module(name, nn.BatchNorm1d(2))
    batch = torch.randn(4, 2)
    with pytest.warns(ckpttool.CheckpointWarning):
        updated = ckpttool.update_bn([batch], a.append(nn.BatchNorm1d(2)))
    for result in (ckpttool.diff(a, b), ckpttool.compare(a[:1], b, batch), updated):
        tags, texts, parser = [], [], html.parser.HTMLParser()
        parser.handle_starttag = lambda tag, _, tags=tags: tags.append(tag)
        parser.handle_data = texts.append
        parser.feed(result._repr_html_())
        assert tags == ["pre"] and "".join(texts) == str(result) and "<img" in str(result)


@pytest.mark.parametrize(
    ("words", "offered"),
    [("hi", "plain,history"), ("diff --ig", "plain,--ignore-dtype"), ("fix a", "file,a")],
)
def test_shell_completion(run_process, words, offered):
    asked = {"COMP_WORDS": f"ckpttool {words}", "COMP_CWORD": str(len(words.split()))}
    env = {**os.environ, **asked, "_CKPTTOOL_COMPLETE": "bash_complete"}
    assert run_process(env=env).stdout.split() == [offered]


def test_a_script_that_is_called_hf_is_not_run(run_process, tmp_path):
    (tmp_path / "hf.py").write_text("open('ran', 'w')\nfrom tests.models import Net as build")
    for name in ("base", "build"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    run_process("validate", "--model", "hf:base", "--device", "cpu", expect=2)
    assert not (tmp_path / "ran").exists()
    run_process("validate", "--model", "hf:build", "--device", "cpu")


def test_a_rule_that_does_harm_is_not_answered_with_another(save, net, run_cli):
    done = run_cli(
        "diff", save(net.state_dict()), *MODEL, "--rename", "head", "fc", "--json", expect=1
    )
    assert [(cause["code"], cause["flags"]) for cause in done.json["result"]["causes"]] == [
        ("renamed", [])
    ]
