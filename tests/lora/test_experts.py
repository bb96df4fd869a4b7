"""Adapters on a mixture's experts, merged into the spelling that the base's files have."""

import json
import sys
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from tests.lora.conftest import adapted, assert_same_logits, opened, saved, transformers

pytestmark = pytest.mark.filterwarnings("ignore")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
OBLONG, SQUARE_DOWN, SQUARE_GATE_UP = 12, 16, 8  # the experts' widths, in a model of width 16


def mixture(kind="mixtral", width=OBLONG):
    library = transformers()
    if int(library.__version__.partition(".")[0]) < 5:
        pytest.skip("needs a transformers that fuses experts")
    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"intermediate_size": width, "moe_intermediate_size": width}
    config = library.CONFIG_MAPPING[kind](**sizes, num_local_experts=4, num_experts_per_tok=2)
    torch.manual_seed(0)
    return library.AutoModelForCausalLM.from_config(config).eval()


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def trained(tmp_path):
    """Save a base and an adapter for it, and return the PeftModel."""

    def make(model, is_fused=False, **settings):
        saved(model, tmp_path / "base", save_original_format=not is_fused)
        tuned = adapted(model, **{"target_parameters": BOTH} | settings)
        saved(tuned, tmp_path / "adapter")
        return tuned

    return make


@pytest.fixture
def merged(run_cli, monkeypatch):
    """Merge, by default as if transformers were not installed, and open the result."""

    def merge(*flags, may_ask=False, expect=0):
        flags = flags or ("--lora", "adapter")
        with monkeypatch.context() as patch:
            if not may_ask:
                patch.setitem(sys.modules, "transformers", None)
            said = run_cli("convert", "base", "out/", "--force", "--json", *flags, expect=expect)
        if expect:
            return said.error
        before, after = (load_file(f"{name}/model.safetensors") for name in ("base", "out"))
        assert before.keys() == after.keys()
        return opened("out")

    return merge


@pytest.mark.parametrize("width", [OBLONG, SQUARE_DOWN, SQUARE_GATE_UP])
@pytest.mark.parametrize(
    ("kind", "is_fused"), [("mixtral", False), ("qwen3_moe", True), ("gpt_oss", True)]
)
def test_both_parameters_merge_without_transformers(kind, is_fused, width, trained, merged):
    tuned = trained(mixture(kind, width), is_fused, target_parameters=BOTH[::-1])
    assert_same_logits(merged(), tuned)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("name", ["gate_up_proj", "layers.1.mlp.experts.down_proj"])
def test_one_parameter_alone(kind, name, trained, merged):
    tuned = trained(mixture(kind, SQUARE_DOWN), target_parameters=[name])
    assert_same_logits(merged(), tuned)


def test_a_lone_square_in_a_fused_file_needs_transformers_or_a_recipe(trained, merged, tmp_path):
    tuned = trained(mixture(width=SQUARE_DOWN), True, target_parameters=["down_proj"])
    assert merged(expect=2) == "ambiguous-adapter"
    assert_same_logits(merged(may_ask=True), tuned)
    (tmp_path / "r.toml").write_text('version = 1\nsteps = [{ lora = "adapter", transposed = [] }]')
    assert_same_logits(merged("--recipe", "r.toml"), tuned)


def test_patterns_name_the_parameter(trained, merged):
    tuned = trained(
        mixture(),
        target_parameters=[*BOTH, "gate.weight"],
        rank_pattern={"gate_up_proj": 5, "layers.1.mlp.experts.down_proj": 1},
        alpha_pattern={"down_proj": 2, "gate.weight": 20, "experts": 99, "gate": 99},
        use_rslora=True,
    )
    assert_same_logits(merged(), tuned)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0"])
@pytest.mark.parametrize("names", [BOTH, BOTH[1:]])
def test_an_older_peft_transposed_the_update(version, names, trained, merged, tmp_path):
    model = mixture(width=SQUARE_DOWN)
    for layer in model.model.layers:  # which makes today's peft do as those did
        layer.mlp.experts.is_transposed = True
    tuned = trained(model, target_parameters=names)
    for module in tuned.modules():
        if hasattr(module, "is_transposed"):
            module.is_transposed = False
    edit_config(tmp_path / "adapter", peft_version=version)
    assert_same_logits(merged(), tuned)
    edit_config(tmp_path / "adapter", peft_version="0.18.2.dev0")
    if names == BOTH:
        assert_same_logits(merged(), tuned)
    else:
        assert merged(may_ask=True, expect=2) == "ambiguous-adapter"


@pytest.mark.parametrize("is_fused", [False, True])
def test_scales_add_up_and_are_rounded_once(is_fused, trained, merged):
    trained(mixture().bfloat16(), is_fused)
    once = merged("--lora", "adapter", "--dtype", "float32")
    twice = ["--lora", "adapter"] * 2 + ["--lora-scale", "0.25", "--lora-scale", "0.75"]
    assert_same_logits(merged(*twice, "--dtype", "float32"), once)
    torch.testing.assert_close(merged().state_dict(), once.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_fused", [False, True])
def test_an_adapter_on_each_experts_own_layers(is_fused, trained, merged, tmp_path):
    """transformers 4 had a Linear for each matrix, and its adapters name those."""
    tuned = trained(mixture(), is_fused)
    factors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    for key in [key for key in factors if ".experts." in key and "lora_A" in key]:
        down, up = factors.pop(key), factors.pop(key.replace("lora_A", "lora_B"))
        names = ["w1", "w3"] if "base_layer" in key else ["w2"]
        for number in range(4):
            for name, rows in zip(names, up[:, number::4].chunk(len(names)), strict=True):
                stem = f"{key.partition('.mlp.')[0]}.block_sparse_moe.experts.{number}.{name}"
                factors[f"{stem}.lora_A.weight"] = down.chunk(4)[number].clone()
                factors[f"{stem}.lora_B.weight"] = rows.contiguous()
    save_file(factors, path)
    edit_config(tmp_path / "adapter", target_parameters=None)
    assert_same_logits(merged(), tuned)


def test_experts_and_a_router_that_were_saved_whole(trained, merged):
    tuned = trained(mixture(), target_parameters=None, modules_to_save=["experts", "gate"])
    assert_same_logits(merged(), tuned)


def test_a_whole_peft_model_folds(trained, run_cli, tmp_path):
    tuned = trained(model := mixture(), alpha_pattern={"down_proj": 2})
    save_file(tuned.state_dict(), tmp_path / "adapter/whole.safetensors")
    model.load_state_dict(ckpttool.load("adapter/whole.safetensors", fold=True, lora_alpha=7))
    assert_same_logits(model, tuned)


def test_a_base_with_fewer_experts_does_not_fit(trained, merged, tmp_path):
    trained(mixture())
    state = load_file(path := tmp_path / "base/model.safetensors")
    save_file({k: v for k, v in state.items() if "s.2." not in k and "s.3." not in k}, path)
    assert merged(expect=2) == "mismatch"


def test_without_its_config_the_parameters_are_unknown(trained, merged, tmp_path):
    trained(mixture())
    (tmp_path / "adapter/adapter_config.json").unlink()
    assert merged("--lora", "adapter", "--lora-alpha", "7", expect=2) == "ambiguous-adapter"


def test_memory_does_not_hold_every_experts_factor(tmp_path):
    count, rank, width = 128, 8, 4096
    down, up = torch.randn(count * rank, width), torch.randn(2, rank * count)
    (adapter := tmp_path / "adapter").mkdir()
    factors = {"mlp.experts.lora_A.weight": down, "mlp.experts.lora_B.weight": up}
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_parameters": ["down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    base, out = tmp_path / "base.safetensors", tmp_path / "out.safetensors"
    save_file({"mlp.experts.down_proj": torch.zeros(count, 2, width)}, base)
    ckpttool.convert(base, out, lora=adapter)  # so that the imports are not counted
    tracemalloc.start()
    try:
        ckpttool.convert(base, out, lora=adapter, force=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.75 * down.nbytes
    wanted = torch.einsum("ore,eri->eoi", up.view(2, rank, count), down.view(count, rank, width))
    torch.testing.assert_close(load_file(out)["mlp.experts.down_proj"], wanted)


def test_loading_into_a_peft_model_checks_each_parameters_scale(trained, run_cli):
    tuned = trained(model := mixture(), alpha_pattern={"down_proj": 2})
    other = adapted(model, seed=2, target_parameters=BOTH, alpha_pattern={"down_proj": 2})
    ckpttool.load_into(other, "adapter", auto=True, strict=False)
    assert_same_logits(other, tuned)
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(
            adapted(model, target_parameters=BOTH), "adapter", auto=True, strict=False
        )
    assert caught.value.code == "adapter-setting"
