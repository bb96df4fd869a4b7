"""The `compare` and `port` commands, judged with stock torch."""

import functools
import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

from tests.oracle import assert_identical, pasted, stock_load
from tests.port import models
from tests.port.models import Language, chain, new_language, old_language, tokens, trained
from tests.port.test_port import Tabled, assert_equivalent, with_parts

HERE = "tests.port.test_commands"
OLD, NEW = "tests.port.models:old_language", "tests.port.models:new_language"
TOKENS = "--input-shape", "2,6:int64", "--device", "cpu"
ROWS = "--input-shape", "5,6", "--device", "cpu"


def port(run_cli, *flags, old=OLD, new=NEW, given=TOKENS, expect=0):
    return run_cli("port", *flags, "--from", old, "--model", new, *given, "--json", expect=expect)


@pytest.fixture
def old(save):
    model = trained(old_language())
    save({"model": nn.DataParallel(model).state_dict(), "epoch": 3}, "old.pth")
    return model


def test_a_port_loads_in_stock_torch_and_its_recipe_serves_a_fine_tune(old, run_cli, save, fixed):
    done = port(run_cli, "old.pth", "-o", "new.safetensors", "--save-recipe", "r.toml")

    new = new_language()
    new.load_state_dict(load_file("new.safetensors"), strict=True)
    assert_equivalent(new, old, tokens())
    assert done.json["result"]["matched"] == len(new.state_dict())
    assert_identical(fixed("old.pth", "--recipe", "r.toml"), new.state_dict(), ordered=False)
    new.load_state_dict(
        fixed(save(trained(old, 1).state_dict()), "--recipe", "r.toml"), strict=True
    )
    assert_equivalent(new, old, tokens())
    flags = "--model", NEW, "--model-b", OLD, *TOKENS
    run_cli("compare", "fixed.pth", "a.pth", *flags)
    run_cli("compare", "fixed.pth", "old.pth", *flags, expect=1)
    run_cli("compare", "old.pth", "old.pth", "--recipe", "r.toml", *flags)


def test_the_output_has_the_files_own_dtype_and_a_default_name(run_cli, save):
    save(trained(old_language()).bfloat16().state_dict())
    port(run_cli, "a.pth")
    assert {value.dtype for value in stock_load("a.ported.pth").values()} == {torch.bfloat16}


def test_the_recipe_holds_the_users_own_flags(run_cli, save, fixed):
    state = trained(old_language()).state_dict()
    save(
        {key.replace("words", "embed"): value for key, value in state.items()}
        | {"x": state["head.weight"]}
    )
    flags = "--rename", "embed", "words", "--exclude", "x"
    port(run_cli, "a.pth", *flags, "-o", "new.pth", "--save-recipe", "r.toml")
    assert_identical(fixed("a.pth", "--recipe", "r.toml"), stock_load("new.pth"), ordered=False)


def tied(**options):
    return Language(tied=True, **options)


@pytest.mark.parametrize("first", ["a.pth", "a.safetensors"])
def test_a_tied_weight_may_be_stored_once_or_twice(run_cli, save, fixed, first):
    old, new = trained(tied()), tied(name="h")
    save(old.state_dict()), save_model(old, "a.safetensors")
    both = {"old": f"{HERE}:tied", "new": f"{HERE}:tied"}
    port(run_cli, first, "--model-arg", "name=h", "--save-recipe", "r.toml", **both)
    for path in ("a.pth", "a.safetensors"):
        new.load_state_dict(fixed(path, "--recipe", "r.toml"), strict=True)
        assert_equivalent(new, old, tokens())


def unequal():
    return new_language(activation=nn.Tanh)


def test_without_a_mapping_it_exits_1_and_writes_nothing(old, run_cli, tmp_path):
    flags = "old.pth", "-o", "new.pth", "--save-recipe", "r.toml"
    done = port(run_cli, *flags, new=f"{HERE}:unequal", expect=1)
    result = done.json["result"]
    assert done.codes[-1] == "not-equivalent" and result["first_layer"] == "layers.0.mlp.activation"
    assert 0 < result["matched"] < result["total"]
    assert [path.name for path in tmp_path.iterdir()] == ["old.pth"]


def pooled():
    return with_parts(new_language(), pooler=nn.Linear(5, 3))


def test_the_hint_for_an_unplaced_weight_gives_the_right_model(old, run_cli, fixed):
    hint = port(run_cli, "old.pth", new=f"{HERE}:pooled", expect=1).json["notes"][-1]["hint"]
    flags = *pasted(hint, "--exclude", 1), "-o", "new.pth", "--save-recipe", "r.toml"
    assert "left-as-built" in port(run_cli, "old.pth", *flags, new=f"{HERE}:pooled").codes
    new = pooled()
    found = new.load_state_dict(stock_load("new.pth"), strict=False)
    assert found == (["pooler.weight", "pooler.bias"], [])
    assert_equivalent(new, old, tokens())
    fixed("old.pth", "--recipe", "r.toml", "--model", f"{HERE}:pooled")


def test_weights_that_the_port_needs_cannot_be_excluded(old, run_cli, tmp_path):
    assert port(run_cli, "old.pth", "--exclude", "blocks.0.first.*", expect=2).error == "bad-rule"
    assert not (tmp_path / "old.ported.pth").exists()


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("unsaved", "saved", {"own-buffers"}),
        ("parameter", "unsaved", {"these-weights-only", "weights-dropped"}),
    ],
)
def test_constants_on_one_side_leave_a_file_that_loads_strictly(run_cli, save, old, new, wanted):
    source, model, spec = trained(Tabled(old)), Tabled(new), "tests.port.test_port:Tabled"
    flags = save(source.state_dict()), "--from-arg", f"kind={old}", "--model-arg", f"kind={new}"
    assert set(port(run_cli, *flags, old=spec, new=spec, given=ROWS).codes) == wanted
    model.load_state_dict(stock_load("a.ported.pth"), strict=True)
    assert_equivalent(model, source, models.rows())


class Doubling(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, *rest)


def in_out():
    return models.InOut(6, 6)


def test_what_the_old_models_loading_code_does_is_in_the_output(run_cli, save):
    old, new = Doubling(), in_out()
    old.load_state_dict(stock_load(path := save(nn.Linear(6, 6).state_dict())))
    done = port(run_cli, path, old=f"{HERE}:Doubling", new=f"{HERE}:in_out", given=ROWS)
    assert "loaded-by-code" in done.codes
    new.load_state_dict(stock_load("a.ported.pth"), strict=True)
    assert_equivalent(new, old, models.rows())


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (("-o", "old.pth", "--force"), "output-is-input"),
        (("--save-recipe", "old.pth", "--force"), "output-is-input"),
        (("--save-recipe", "taken"), "output-exists"),
        (("-o", "taken"), "output-exists"),
        (("-o", "x", "--save-recipe", "x"), "usage"),
        (("--tolerance", "nan"), "usage"),
        (("--input-shape", "3"), "model-failed"),
        (("--from-arg", "width=3"), "bad-model"),
        (("--rename", "words", "other"), "mismatch"),
    ],
)
def test_bad_input_changes_nothing(old, run_cli, tmp_path, flags, code):
    (tmp_path / "taken").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert port(run_cli, "old.pth", *flags, expect=2).error == code
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["fix a.pth -o", "convert a.pth", "average a.pth a.pth -o"])
def test_no_output_replaces_the_recipe(refusal, save, tmp_path, command):
    save(chain("a").state_dict())
    (tmp_path / "r").write_text(text := "version = 1\nsteps = []\n")
    assert refusal(*command.split(), "r", "--recipe", "r", "--force") == "output-is-input"
    assert (tmp_path / "r").read_text() == text


def test_both_commands_need_an_input_and_one_device(old, refusal):
    both = "--model", OLD
    assert refusal("compare", "old.pth", "old.pth", *both) == "usage"
    assert refusal("port", "old.pth", "--from", OLD, *both) == "usage"
    assert refusal("compare", "old.pth", "old.pth", *both, *TOKENS[:3], "cpu,cpu") == "usage"


def compare(run_cli, *flags, model=OLD, given=TOKENS, expect=0):
    return run_cli("compare", *flags, "--model", model, *given, "--json", expect=expect).json


def test_compare_names_the_layer_in_json(old, run_cli, save):
    state = old.state_dict()
    state["blocks.1.attention.out.weight"] = state["blocks.1.attention.out.weight"].T
    result = compare(run_cli, save(state), "old.pth", expect=1)["result"]
    assert (result["first_layer"], result["growth"]) == ("blocks.1.attention.out", "sudden")
    assert result["predictions"]["total"] == 12 and result["relative"] > result["tolerance"]
    gaps = {layer["name"]: layer["gap"] for layer in result["layers"]}
    assert gaps["blocks.0.mlp.narrow"] == 0 < gaps["blocks.2.mlp.narrow"]


def test_a_cast_passes_and_the_hint_for_less_works(old, run_cli):
    run_cli("convert", "old.pth", "half.safetensors", "--dtype", "bfloat16")
    result = compare(run_cli, "half.safetensors", "old.pth")["result"]
    assert (result["dtypes"], result["rounding"]) == (["float32"] * 2, "bfloat16")
    assert 0 < result["relative"] < result["tolerance"] and result["fault"] is None
    found = compare(run_cli, "half.safetensors", "old.pth", "--tolerance", "1e-4", expect=1)
    assert found["result"]["growth"] == "gradual"
    compare(
        run_cli,
        "half.safetensors",
        "old.pth",
        *pasted(found["notes"][-1]["hint"], "--tolerance", 1),
    )


@functools.cache
def the_only_model():
    return old_language()


def test_a_factory_that_returns_one_object_cannot_make_two_files_agree(old, run_cli, save):
    other = save(trained(old_language(), 1).state_dict())
    compare(run_cli, other, "old.pth", model=f"{HERE}:the_only_model", expect=1)


def batches():
    return [{"input_ids": tokens()} for _ in range(3)]


def test_two_sets_of_one_file_on_the_users_data(run_cli, save):
    sets = {
        name: trained(old_language(), n).state_dict() for n, name in enumerate(["model", "ema"])
    }
    path, given = save(sets), ("--data", f"{HERE}:batches", "--device", "cpu")
    compare(run_cli, path, path, "--select", "ema", "--select-b", "model", given=given, expect=1)
    compare(run_cli, path, path, "--select", "ema", "--select-b", "ema", given=given)


def test_an_exclusion_need_match_on_one_side_only(old, run_cli, save, refusal):
    path = save(old.state_dict() | {"extra": torch.ones(3)})
    compare(run_cli, path, "old.pth", "--exclude", "extra")
    (note,) = compare(run_cli, path, path, "--exclude", "extra", "--exclude", "head.*")["notes"][
        -1:
    ]
    assert (note["code"], note["level"]) == ("left-as-built", "warning")
    assert refusal("compare", path, path, "--exclude", "no", "--model", OLD, *TOKENS) == "bad-rule"


def crossed():
    return chain("second", "first")


def test_the_hints_lead_from_a_guess_to_port_and_from_a_likely_repair_to_compare(run_cli, save):
    old = trained(chain("left", "other"))
    save_model(old, "a.safetensors")
    said = run_cli("diff", "a.safetensors", "--model", f"{HERE}:crossed", expect=1).said
    assert "`ckpttool port`" in said
    port(run_cli, "a.safetensors", old=f"{HERE}:plain", new=f"{HERE}:crossed", given=ROWS)
    (new := crossed()).load_state_dict(load_file("a.ported.safetensors"), strict=True)
    assert_equivalent(new, old, models.rows())

    save(trained(Language()).state_dict())
    flags = "--model", "tests.port.models:Language", "--model-arg", "name=h"
    notes = run_cli("fix", "a.pth", "--auto", *flags, "--json").json["notes"]
    assert "`ckpttool compare`" in next(n["hint"] for n in notes if n["code"] == "unproven")
    run_cli("compare", "a.fixed.pth", "a.pth", *flags, "--model-b", flags[1], *TOKENS)


def plain():
    return chain("left", "other")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu(old, run_cli):
    import ckpttool

    given = *TOKENS[:3], "cuda"
    port(run_cli, "old.pth", given=given)
    (new := new_language()).load_state_dict(stock_load("old.ported.pth"), strict=True)
    assert_equivalent(new, old, tokens())
    compare(run_cli, "old.ported.pth", "old.pth", "--model-b", OLD, model=NEW, given=given)

    source, model = trained(models.Convolutional()), models.Convolutional(last=True).cuda()
    ckpttool.port(source, model, models.images())
    assert ckpttool.compare(model, source, models.images()).ok
    model.left[2] = nn.ELU()
    assert ckpttool.compare(model, source, models.images()).first_layer == "left.2"
    assert model.head.weight.is_cuda and not source.head.weight.is_cuda


def test_the_hint_for_a_file_that_does_not_fit_the_old_model_works(run_cli, save):
    old = trained(Language("h", order="vqk"))
    flags = "--from-arg", "order=vqk"
    spec = "tests.port.models:Language"
    hint = port(run_cli, save(old.state_dict()), *flags, old=spec, expect=2).json["error"]["hint"]
    run_cli(*shlex.split(hint.split("`")[1])[1:])
    port(run_cli, "fitted.pth", *flags, old=spec)
    (new := new_language()).load_state_dict(stock_load("fitted.ported.pth"), strict=True)
    assert_equivalent(new, old, tokens())


class Touchy(torch.nn.Sequential):
    """Each step adds a large number and takes it away, which loses a little in float32."""

    def __init__(self):
        super().__init__(*(torch.nn.Linear(32, 32, bias=False) for _ in range(40)))
        for layer in self:
            torch.nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        for layer in self:
            x = layer(x) + 3000 - 3000
        return x


@pytest.mark.parametrize(("change", "code"), [(1e-6, 0), (3e-3, 1)])
def test_a_models_own_rounding_is_no_difference(save, run_cli, change, code):
    torch.manual_seed(0)
    state = Touchy().state_dict()
    other = {key: value * (1 + change * torch.randn_like(value)) for key, value in state.items()}
    flags = "--model", f"{__name__}:Touchy", "--input-shape", "64,32", "--device", "cpu", "--json"
    run_cli("compare", save(state), save(other, "b.pth"), *flags, expect=code)
    run_cli("compare", "a.pth", "b.pth", *flags, "--tolerance", "1e-4", expect=1)


class Shuffled(nn.Module):
    """It keeps something random where no checkpoint saves it, or where that does no harm."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer = kind, nn.Linear(6, 6)
        order = torch.randperm(6)
        if kind in ("buffer", "saved"):
            self.register_buffer("order", order, persistent=kind == "saved")
        else:
            seeded = torch.randperm(6, generator=torch.Generator().manual_seed(1))
            kinds = {"late": None, "list": order.tolist(), "array": order.numpy(), "seeded": seeded}
            self.order = kinds.get(kind, [nn.Linear(6, 6)] if kind == "layers" else order)

    def forward(self, x):
        if self.order is None or self.kind == "each time":
            self.order = torch.randperm(6)
        if self.kind == "numpy":
            return self.layer(x) + np.random.rand()
        if self.kind == "layers":
            return self.layer(self.order[0](x))
        return self.layer(x if self.kind == "unused" else x[:, self.order])


@pytest.mark.parametrize(
    ("kind", "code"),
    [*((kind, 1) for kind in ("tensor", "buffer", "list", "array", "layers", "late")),
     *((kind, 0) for kind in ("saved", "seeded", "unused", "each time", "numpy"))],
)  # fmt: skip
def test_random_values_that_no_checkpoint_saves(run_cli, save, kind, code):
    path, spec = save(Shuffled(kind).state_dict()), f"{HERE}:Shuffled"
    flags = "--model", spec, "--model-arg", f"kind={kind}", *ROWS, "--json"
    found = run_cli("validate", path, *flags, expect=code).json["notes"]
    assert any("order" in n["message"] for n in found if n["code"] == "unsaved-values") == code
    assert ("unsaved-values" in run_cli("compare", path, path, *flags, expect=code).codes) == code
    run_cli("port", path, "--from", spec, "--from-arg", f"kind={kind}", *flags, expect=code)


class Bound(nn.Conv2d):
    def __init__(self, shift):
        super().__init__(3, 3, 1)
        self.shift = shift

    def forward(self, x):
        return super().forward(x) + self.shift * (x.shape[2] != x.shape[3])


@pytest.mark.parametrize(
    ("scale", "shift", "code"), [(0, 0, "proven-by-noise"), (1, 1, "this-shape-only")]
)
def test_a_port_says_what_its_proof_rests_on(run_cli, save, scale, shift, code):
    state = Bound(0).state_dict()
    path, spec = save(state | {"weight": scale * state["weight"]}), f"{HERE}:Bound"
    flags = path, "--from-arg", "shift=0", "--model-arg", f"shift={shift}"
    given = "--input-shape", "2,3,4,4", "--device", "cpu"
    assert code in port(run_cli, *flags, old=spec, new=spec, given=given).codes
