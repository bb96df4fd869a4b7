"""What `auto` mends gives the old model's outputs; so do its steps, its recipe and its flags."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import ckpttool
from tests.models import Holder
from tests.oracle import assert_identical
from tests.repair.zoo import ROWS, TOKENS, Chain, Conv1D, Transformer, filled, linears

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("net.0 net.2 net.4", "layers.0 layers.1 layers.2"),
        ("net.0 net.2 net.4", "net.0 net.1 net.2"),
        ("net.0 net.1 net.2", "stem net.0 net.1"),
        ("stem net.0 net.1", "net.0 net.1 head"),
        ("fc1 fc2 fc3", "fc0 fc1 fc2"),
        ("head body.0 body.1 tail", "net.0 net.1 net.2 net.3"),
        ("encoder.0 encoder.1 decoder.0 decoder.1", "net.0 net.1 net.2 net.3"),
        ("b.fc.1 b.fc.2", "b.fc1 b.fc2"),
        (" ".join(f"blocks.{n}" for n in range(12)), " ".join(f"fc{n + 1}" for n in range(12))),
    ],
)
def test_layers_of_one_shape_keep_their_order(trial, old, new, is_sorted):
    case = trial(filled(linears(*old.split())), linears(*new.split()), ROWS, is_sorted=is_sorted)
    assert case.every_way() == case.pasted() == "right"


def test_order_is_evidence_where_names_say_nothing(trial):
    old, new = filled(linears("lift", "net.0", "net.1")), linears("net.0", "net.1", "readout")
    assert trial(old, new, ROWS).every_way() == "right"
    assert trial(old, new, ROWS, is_sorted=True).every_way() == "refused"


@pytest.mark.parametrize("is_sorted", [False, True])
def test_names_outrank_the_order_of_declaring(trial, is_sorted):
    new = linears("to_q", "to_k", "to_v", "to_out.0", declared=["to_k", "to_v", "to_q", "to_out.0"])
    old = filled(linears("query", "key", "value", "proj_attn"))
    case = trial(old, new, ROWS, is_sorted=is_sorted)
    assert case.every_way() == case.pasted() == "right"


@pytest.mark.parametrize("name", ["{}proj", "w_{}s", "to{}", "{}linear", "W{}", "fc_{}"])
def test_roles_in_run_together_names(trial, name):
    q, k, v = (name.format(role) for role in "qkv")
    old = filled(linears(q, k, v, declared=[k, q, v]))
    assert trial(old, linears("query", "key", "value"), ROWS).every_way() == "right"


def test_a_norm_goes_with_the_layer_before_it(trial):
    def build(*paths):
        layers = nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 5), nn.LayerNorm(5)
        return Chain(dict(zip(paths, layers, strict=True)))

    old = filled(build("z.fc", "z.norm", "a.fc", "a.norm"))
    assert trial(old, build(*"0123"), ROWS, is_sorted=True).every_way() == "right"


class Recurrent(nn.Module):
    def __init__(self, cells):
        super().__init__()
        self.rnn = nn.ModuleList(nn.LSTMCell(6, 6) for _ in "ab") if cells else nn.LSTM(6, 6, 2)

    def forward(self, x):
        if isinstance(self.rnn, nn.LSTM):
            return self.rnn(x)[0]
        for cell in self.rnn:
            states = [None]
            states += (cell(row, states[-1]) for row in x)
            x = torch.stack([hidden for hidden, _ in states[1:]])
        return x


@pytest.mark.parametrize("cells", [False, True])
def test_an_lstm_against_cells(trial, cells):
    assert trial(filled(Recurrent(cells)), Recurrent(not cells), ROWS).every_way() == "right"


def convolutions(wrap, prefix="net", layer=nn.Conv1d):
    return Chain({f"{prefix}.{n}": wrap(layer(4, 4, 2)) for n in range(2)})


def pruned(layer):
    return prune.l1_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 0.5)


WEIGHT_NORMS = [
    nn.utils.weight_norm,
    parametrizations.weight_norm,
    lambda layer: nn.utils.weight_norm(layer, dim=2),
    lambda layer: parametrizations.weight_norm(layer, dim=None),
]


@pytest.mark.parametrize("prefix", ["net", "moved"])
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize(
    "wrap", [*WEIGHT_NORMS, nn.utils.spectral_norm, parametrizations.spectral_norm, pruned]
)
def test_folding_into_a_plain_weight(trial, wrap, layer, prefix):
    old = filled(convolutions(wrap, layer=layer)).train()
    for _ in range(5):
        old(ROWS)
    case = trial(old.eval(), convolutions(lambda x: x, prefix, layer), ROWS)
    assert case.every_way() == case.pasted() == "right"
    assert prefix != "net" or case.fixed("--fold") == "right"


@pytest.mark.parametrize("prefix", ["net", "moved"])
@pytest.mark.parametrize("wrap", WEIGHT_NORMS)
def test_a_plain_weight_into_weight_norm_even_with_a_dead_filter(trial, wrap, prefix):
    old = filled(convolutions(lambda x: x))
    old.get_submodule("net.0").weight.data[1] = 0
    assert trial(old, convolutions(wrap, prefix), ROWS).every_way() == "right"


@pytest.mark.parametrize("prefix", ["net", "moved"])
def test_weight_norm_along_another_dim_is_no_reshape(trial, prefix):
    old = filled(convolutions(nn.utils.weight_norm))
    new = convolutions(lambda layer: nn.utils.weight_norm(layer, dim=1), prefix)
    assert trial(old, new, ROWS).every_way() == ("right" if prefix == "net" else "refused")


@pytest.mark.parametrize("step", [1, -1])
def test_a_fused_name_gives_the_order_of_its_parts(step):
    parts = {role: torch.randn(4, 6) for role in "qkvo"}
    old, new = {"to_q": "q", "to_kv": "kv", "to_out": "o"}, {"to_qkv": "qkv", "to_out": "o"}
    a, b = (
        {f"{name}.weight": torch.cat([*map(parts.get, roles)]) for name, roles in side.items()}
        for side in (old, new)[::step]
    )
    model = Chain({key[:-7]: nn.Linear(6, len(value), False) for key, value in b.items()})
    ckpttool.load_into(model, a, auto=True)
    assert_identical(model.state_dict(), b)


def test_a_glob_in_the_targets_spelling_works_with_auto():
    old, new = filled(Transformer()), Holder(net=Transformer(qkv=True))
    assert ckpttool.load_into(new, old.state_dict(), exclude=["net.lm_head.*"], auto=True).ok
    assert not torch.equal(new.net.lm_head.weight, old.lm_head.weight)


def test_a_whole_peft_model_is_not_called_clean(save, run_cli):
    layer = Holder(base_layer=nn.Linear(2, 2), lora_A=nn.Linear(2, 1, False))
    source = save(Holder(base_model=Holder(model=Holder(fc=layer))).state_dict())
    assert run_cli("fix", source, "--auto", "--json").codes == ["mended", "unmerged-lora"]


def test_weight_norm_stays_where_the_model_has_it(trial):
    old, new = convolutions(nn.utils.weight_norm), convolutions(lambda x: x)
    nn.utils.weight_norm(new.get_submodule("net.1"))
    case = trial(filled(old), new, ROWS)
    assert case.every_way() == "right" and case.causes()[0]["flags"] == []


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("fused_in_file", [False, True])
@pytest.mark.parametrize("style", ["llama", "bert"])
def test_fusing_and_splitting(trial, style, fused_in_file, shared):
    has_gate_up = fused_in_file and style == "llama"
    old = filled(Transformer(style, shared=shared, qkv=fused_in_file, gate_up=has_gate_up))
    new = Transformer(shared=shared, qkv=not fused_in_file, gate_up=not fused_in_file)
    case = trial(old, new, TOKENS, is_sorted=True)
    assert case.every_way() == "right"
    warnings = {note["code"] for note in case.fixed_notes("--auto") if note["level"] == "warning"}
    assert warnings == {"unproven"}


class Attention(nn.Module):
    def __init__(self, stock):
        super().__init__()
        names = "q_proj", "k_proj", "v_proj", "o_proj"
        own = nn.ModuleDict({name: nn.Linear(6, 6) for name in names})
        self.attn = nn.MultiheadAttention(6, 1) if stock else own

    def forward(self, x):
        if isinstance(self.attn, nn.MultiheadAttention):
            return self.attn(x, x, x)[0]
        *inputs, out = self.attn.values()
        return out(nn.functional.scaled_dot_product_attention(*(f(x[None]) for f in inputs))[0])


@pytest.mark.parametrize("stock", [False, True])
def test_torchs_own_attention(trial, stock):
    assert trial(filled(Attention(stock)), Attention(not stock), ROWS).every_way() == "right"


class Experts(nn.Module):
    def __init__(self, stacked, hidden):
        super().__init__()
        if stacked:
            self.experts = Holder(
                gate_up_proj=nn.Parameter(torch.zeros(11, 2 * hidden, 6)),
                down_proj=nn.Parameter(torch.zeros(11, 6, hidden)),
            )
            return
        shapes = {"w1": (6, hidden), "w2": (hidden, 6), "w3": (6, hidden)}
        self.experts = nn.ModuleList(
            Holder(**{name: nn.Linear(*shape, False) for name, shape in shapes.items()})
            for _ in range(11)
        )

    def forward(self, x):
        if isinstance(self.experts, Holder):
            weights = zip(self.experts.gate_up_proj, self.experts.down_proj, strict=True)
        else:
            weights = ((torch.cat([e.w1.weight, e.w3.weight]), e.w2.weight) for e in self.experts)
        outputs = []
        for both, down in weights:
            gate, up = (x @ both.T).chunk(2, -1)
            outputs.append((gate.sigmoid() * up) @ down.T)
        return torch.stack(outputs)


@pytest.mark.parametrize("hidden", [3, 5])
@pytest.mark.parametrize("stacked", [False, True])
def test_stacking_and_unstacking_experts(trial, stacked, hidden):
    old, new = filled(Experts(stacked, hidden)), Experts(not stacked, hidden)
    assert trial(old, new, ROWS, is_sorted=True).every_way() == "right"


@pytest.mark.parametrize(("old", "new"), [(nn.Linear, Conv1D), (Conv1D, nn.Linear)])
def test_square_members_of_a_transposed_family_follow_it(trial, old, new):
    models = (Transformer("gpt", qkv=True, layer=layer, tied=True) for layer in (old, new))
    case = trial(filled(next(models)), next(models), TOKENS)
    assert case.every_way() == "right"
    assert "h.1.attn.c_proj.weight" in case.causes()[0]["keys"]


class Graph(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.lin, self.bias = nn.Linear(n_in, n_out, False), nn.Parameter(torch.zeros(n_out))

    def forward(self, x):
        return self.lin(x) + self.bias


@pytest.mark.parametrize(("widths", "outcome"), [([6, 8, 8, 3], "right"), ([6] * 4, "refused")])
def test_a_matrix_that_moves_without_its_bias(trial, widths, outcome):
    def build(layer):
        convs = {f"conv{n}": layer(*widths[n : n + 2]) for n in range(3)}
        return Chain({**convs, "fc": nn.Linear(widths[-1], widths[-1])})

    assert trial(filled(build(Conv1D)), build(Graph), ROWS).every_way() == outcome


class Sparse(nn.Module):
    def __init__(self, n_in, n_out, layout):
        super().__init__()
        sizes = {"o": n_out, "i": n_in, "d": 3, "h": 3, "w": 3}
        self.layout, self.weight = layout, nn.Parameter(torch.zeros(*map(sizes.get, layout)))

    def forward(self, x):
        return nn.functional.conv3d(
            x, torch.einsum(f"{self.layout}->oidhw", self.weight), padding=1
        )


@pytest.mark.parametrize(("widths", "outcome"), [([3, 3, 4, 4], "right"), ([4] * 4, "refused")])
def test_kernels_in_another_layout(trial, widths, outcome):
    old, new = (
        Chain({f"conv{n}": Sparse(*widths[n : n + 2], layout) for n in range(3)})
        for layout in ("dhwio", "odhwi")
    )
    assert trial(filled(old), new, torch.randn(widths[0], 3, 3, 3)).every_way() == outcome


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("position_ids", torch.arange(5)[None], "constant"),
        ("relative_position_index", torch.arange(9).view(3, 3), "constant"),
        ("mask", torch.ones(1, 1, 6, 6).tril(), "constant"),
        ("mask", torch.full((6, 6), -torch.inf).triu(1), "constant"),
        ("total_ops", torch.zeros(1), "profiler"),
        ("inv_freq", 100 ** -(torch.arange(4) / 4), "constant"),
        ("mask", torch.eye(6), "unexpected"),
        ("inv_freq", torch.tensor([0.9, 0.2, 0.3, 0.01]), "trained-part"),
    ],
)
def test_only_constants_are_dropped(trial, name, value, code):
    old = filled(linears("old.0", "old.1"))
    old.get_submodule("old.0").register_buffer(name, value)
    case = trial(old, linears("new.0", "new.1"), ROWS)
    assert [(c["code"], c["lossy"]) for c in case.causes()][1:] == [(code, False)]
    assert case.every_way() == ("right" if code in ("constant", "profiler") else "refused")


def test_a_constant_that_only_the_model_has_keeps_its_value(trial):
    new = linears("a")
    new.register_buffer("position_ids", torch.arange(5))
    case = trial(filled(linears("a")), new, ROWS)
    assert case.loaded(auto=True) == case.replayed() == case.with_steps() == "right"


@pytest.mark.parametrize("wrap_old", [nn.DataParallel, lambda x: nn.DataParallel(AveragedModel(x))])
@pytest.mark.parametrize("wrap_new", [lambda x: x, nn.DataParallel])
def test_remedies_work_through_wrappers(trial, wrap_old, wrap_new):
    old, new = wrap_old(filled(Transformer("bert"))), wrap_new(Transformer(qkv=True, layer=Conv1D))
    assert trial(old, new, TOKENS).every_way() == "right"


def test_remedies_work_under_a_prefix_that_the_target_removes(trial):
    old = filled(Transformer("gpt", qkv=True))
    new = Transformer("gpt", qkv=True, layer=Conv1D)
    assert trial(old, new, TOKENS, state=Holder(net=old).state_dict()).every_way() == "right"


@pytest.mark.parametrize(
    "prefix", ["_module.", "_module.module.", "_forward_module.module.", "base_model.model."]
)
def test_a_librarys_prefix_goes_only_on_request(net, save, run_cli, fixed, prefix):
    state = net.state_dict()
    source = save({prefix + key: value for key, value in state.items()})

    said = run_cli("fix", source, "--json")

    assert not said.json["result"]["clean"] and "library-prefix" in said.codes
    assert "library-prefix" in run_cli("inspect", source, "--json").codes
    assert_identical(fixed(source, "--auto"), state)
    assert_identical(fixed(source, "--rename", prefix, ""), state)


def test_without_a_target_a_note_says_what_would_mend_it(net, save, run_cli, fixed):
    state = net.state_dict()
    profiled = save({**state, "total_ops": torch.zeros(1)})
    assert run_cli("fix", profiled, "--json").codes == ["profiler-counters"]
    assert "mended" in run_cli("fix", profiled, "--auto", "--force", "--json").codes
    assert_identical(fixed(profiled, "--auto"), state)
    prune.identity(net.head, "weight")
    source = save(net.state_dict(), "pruned.pth")
    assert run_cli("fix", source, "--json").codes == ["foldable"]
    assert run_cli("convert", source, "b.safetensors", "--fold", "--json").codes == ["folded"]
    assert ckpttool.diff("b.safetensors", state).ok


def test_without_strict_what_is_in_doubt_is_not_loaded():
    def build(layer):
        names = {"mlp.up": (6, 8), "mlp.down": (8, 6), "mix": (6, 6)}
        return Chain(
            {name: layer(*shape) for name, shape in names.items()} | {"n": nn.LayerNorm(6)}
        )

    old, new = filled(build(Conv1D)), build(nn.Linear)
    square = new.mix.weight.clone()
    result = ckpttool.load_into(new, old.state_dict(), auto=True, strict=False)
    assert not result.ok and torch.equal(new.mix.weight, square)
    assert torch.equal(new.n.weight, old.n.weight)


def test_validate_takes_auto(save, run_cli):
    source = save(filled(Transformer("bert", qkv=True)).state_dict())
    command = "validate", source, "--model", "tests.repair.zoo:Transformer", "--device", "cpu"
    run_cli(*command, expect=1)
    assert "unproven" in run_cli(*command, "--auto", "--json").codes
