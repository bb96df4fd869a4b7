"""Adapters that are not peft's LoRA are named, and never pass for plain or folded weights."""

import warnings

import pytest
import torch
from torch import nn

from tests.lora.conftest import llama
from tests.oracle import pasted

SPELLINGS = {
    "kohya": ["lora_unet_fc.lora_down.weight", "lora_unet_fc.lora_up.weight"],
    "kohya, by module": ["fc.lora_down.weight", "fc.lora_up.weight"],
    "diffusers": ["fc.processor.to_q_lora.down.weight", "fc.processor.to_q_lora.up.weight"],
    "diffusers, by layer": ["fc.lora_linear_layer.down.weight", "fc.lora_linear_layer.up.weight"],
    "loha": ["fc.hada_w1_a", "fc.hada_w1_b", "fc.hada_w2_a", "fc.hada_w2_b"],
    "lokr": ["lycoris_fc.lokr_w1", "lycoris_fc.lokr_w2"],
    "loralib": ["fc.lora_A", "fc.lora_B"],
    "torchtune": ["fc.lora_a.weight", "fc.lora_b.weight"],
}
FOLD = "--fold", "--lora-alpha", "4"


def warned(done):
    return {note["code"] for note in done.json["notes"] if note["level"] == "warning"}


def assert_named_and_not_folded(adapter, whole, run_cli, save):
    for state, code in ((adapter, "adapter"), (whole, "unmerged-lora")):
        path = save(state, f"{code}.pth")
        assert code in warned(run_cli("fix", path, "--json"))
        run_cli("fix", path, *FOLD, "-o", "folded.pth", expect=2)


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_librarys_adapter(name, run_cli, save, refusal, fixed):
    adapter, other = ({key: torch.randn(2, 2) for key in SPELLINGS[name]} for _ in range(2))
    base = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("fc", "b", "c", "d")}).state_dict()
    assert_named_and_not_folded(adapter, base | adapter, run_cli, save)
    paths = save(adapter, "1.pth"), save(other, "2.pth")
    assert refusal("average", *paths, "-o", "mean.pth") == "unmerged-lora"
    merge = "fix", save(base), "--lora", paths[0], *FOLD[1:]
    if name in ("kohya", "kohya, by module", "diffusers, by layer"):
        down, up = adapter.values()
        torch.testing.assert_close(
            fixed(*merge[1:])["fc.weight"], base["fc.weight"] + 2 * up @ down
        )
    else:
        assert refusal(*merge) == ("mismatch" if name == "diffusers" else "unsupported-format")


@pytest.mark.parametrize(
    ("method", "settings"),
    [("IA3", {"feedforward_modules": []}), ("AdaLora", {"total_step": 9}), ("LoHa", {}),
     ("Vera", {"r": 2}), ("OFT", {"oft_block_size": 4, "r": 0})],
)  # fmt: skip
def test_pefts_other_methods(method, settings, run_cli, save):
    peft = pytest.importorskip("peft")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = getattr(peft, f"{method}Config")(target_modules=["q_proj"], **settings)
        model = peft.get_peft_model(llama(), config)
        adapter = peft.get_peft_model_state_dict(model)
    assert_named_and_not_folded(adapter, model.state_dict(), run_cli, save)


def test_an_adapter_alone_cannot_be_folded(refusal, save):
    adapter = {f"base_model.model.fc.lora_{side}.weight": torch.randn(2, 2) for side in "AB"}
    assert refusal("fix", save(adapter), *FOLD) == "usage"


def test_the_hint_for_loralib_gives_the_right_model(run_cli, save, fixed):
    loralib = pytest.importorskip("loralib")
    tuned, x = nn.Sequential(loralib.Linear(4, 3, r=2, lora_alpha=4)), torch.randn(5, 4)
    nn.init.normal_(tuned[0].lora_B)
    wanted, path = tuned(x), save(tuned.eval().state_dict())
    hint = run_cli("fix", path, *FOLD, "--json", expect=2).json["error"]["hint"]
    (plain := nn.Sequential(nn.Linear(4, 3))).load_state_dict(
        fixed(path, *pasted(hint, "--exclude", 1))
    )
    torch.testing.assert_close(plain(x), wanted)


@pytest.mark.parametrize(
    "key",
    ["flora_b.weight", "soft_gate.weight", "explorator.a", "base_layer.0.weight", "road_head.bias",
     "shadow_upsample.weight", "w_lora.lora.0.weight", "q_a_proj.weight", "prompt_embeddings"],
)  # fmt: skip
def test_an_ordinary_name_is_no_adapter(key, run_cli, save):
    state = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))).state_dict() | {key: torch.ones(2)}
    assert not warned(run_cli("fix", save(state), "--fold", "--json"))
