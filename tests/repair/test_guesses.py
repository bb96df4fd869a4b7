"""Where several readings remain, nothing is offered; and each cause is called what it is."""

import re
import shlex
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import ckpttool
from tests.models import Holder, Net, trained
from tests.oracle import pasted
from tests.repair.zoo import ROWS, TOKENS, Chain, Conv1D, Transformer, filled, linears

pytestmark = pytest.mark.filterwarnings("ignore")

META = {"q": "self_attn.wq", "k": "self_attn.wk"}
NEOX = {"qkv": "self_attn.query_key_value"}


def normed(first, second):
    layers = {"fc": lambda: nn.Linear(6, 6), "ln": lambda: nn.LayerNorm(6)}
    return Chain({f"net.{n}": layers[kind]() for n, kind in enumerate([first, second] * 2)})


@pytest.mark.parametrize(
    ("old", "new", "is_sorted"),
    [
        (lambda: linears("left", "other"), lambda: linears("a", "b"), True),
        (lambda: linears("key", "x"), lambda: linears("value", "x"), False),
        (lambda: linears("encoder.0"), lambda: linears("decoder.0"), False),
        (lambda: linears("up2", "up1"), lambda: linears("net.0", "net.1"), False),
        (lambda: linears("up2", "up1"), lambda: linears("ups.0", "ups.1"), True),
        (lambda: linears("fc", "out"), lambda: linears("hidden", "fc"), False),
        (lambda: linears("fc", "out"), lambda: linears("hidden", "fc"), True),
        (lambda: linears("proj", "fc", "out"), lambda: linears("embed", "proj", "out"), False),
        (lambda: linears("g", "theta", "phi"), lambda: linears("query", "key", "value"), False),
        (lambda: linears("up_gate_proj"), lambda: linears("gate_up_proj"), False),
        (lambda: linears("a", "b"), lambda: linears("k", "q"), False),
        (lambda: linears("a", "b"), lambda: linears("gate", "up"), False),
        (lambda: linears("fc1", "fc2", "fc3"), lambda: linears("a", "fc1", "fc2"), False),
        (
            lambda: linears("a.0", "a.1", "b.0", "b.1"),
            lambda: linears("net.0.x", "net.0.y", "net.1.x", "net.1.y"),
            False,
        ),
        (
            lambda: normed("fc", "ln"),
            lambda: Holder(net=nn.Sequential(nn.Identity(), *normed("ln", "fc").net.children())),
            False,
        ),
        (lambda: Transformer(names=META), Transformer, False),
        (Transformer, lambda: Transformer(names=META), False),
        (lambda: Transformer(names=META), lambda: Transformer(qkv=True), False),
        (lambda: Transformer(qkv=True, names=NEOX), Transformer, False),
        (Transformer, lambda: Transformer(qkv=True, names=NEOX), False),
        (lambda: Transformer(qkv=True, names=NEOX), lambda: Transformer(qkv=True), False),
        (lambda: Transformer(layer=Conv1D), Transformer, False),
    ],
)
def test_a_guess_has_no_flags_and_no_steps(trial, old, new, is_sorted):
    case = trial(filled(old()), new(), None, is_sorted=is_sorted)
    guesses = [cause for cause in case.causes() if cause["certainty"] == "guess"]
    assert guesses and not any(cause["flags"] or cause["steps"] for cause in guesses)
    assert not any(cause["lossy"] and cause["flags"] for cause in case.causes())
    assert case.every_way() == "refused"


def uncommented(path):
    path.write_text(re.sub(r"(?m)^  # (?=\{ \w+ =|  [\[\"]|\])", "  ", path.read_text()))
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda: Transformer("bert", layer=Conv1D, bias=False, names={"out": "o"}), Transformer),
        (lambda: Transformer("gpt", qkv=True, names=NEOX), Transformer),
        (Transformer, lambda: Transformer("gpt", qkv=True, names=NEOX)),
    ],
)
def test_the_readings_in_a_recipe_work_once_they_are_taken(trial, tmp_path, old, new):
    old = filled(old())
    case = trial(old, new(bias=False) if "o" in old.names.values() else new(), TOKENS)
    assert case.replayed() == "refused"
    assert case.loaded(recipe=uncommented(tmp_path / "saved.toml")) == "right"
    assert "unproven" in [note.code for note in case.result.notes]


def test_the_reading_for_metas_rows_is_transformers_permutation(trial, tmp_path):
    old, new = (
        filled(Transformer(names=META, width=128, shared=16)),
        Transformer(width=128, shared=16),
    )
    case = trial(old, new, None)
    assert case.replayed() == "refused"
    state = ckpttool.load(case.path, recipe=uncommented(tmp_path / "saved.toml"))
    for name in "qk":
        weight = old.state_dict()[f"model.layers.1.self_attn.w{name}.weight"]
        wanted = weight.view(-1, 32, 2, 128).transpose(1, 2).flatten(0, 2)
        assert torch.equal(state[f"model.layers.1.self_attn.{name}_proj.weight"], wanted)


def test_trained_weights_are_not_offered_for_dropping_while_others_are_unfilled(trial):
    old, new = linears("a", "b", "c", "x", "y"), linears("a", "b", "c", "u", "v", "w")
    causes = trial(old, new, None).causes()
    assert [(c["code"], c["flags"]) for c in causes] == [("missing", []), ("unexpected", [])]


def test_a_pooler_is_no_other_layer(trial):
    old, new = linears("a", "b", "cls.transform.dense"), linears("a", "b", "pooler.dense")
    causes = trial(old, new, None).causes()
    assert [(c["code"], c["lossy"]) for c in causes] == [("missing", True), ("unexpected", True)]


def test_spectral_norm_in_the_model_is_not_mended(trial):
    new = linears("b", layer=lambda *sizes: parametrizations.spectral_norm(nn.Linear(*sizes)))
    case = trial(filled(linears("a")), new, ROWS)
    assert case.summary()[-1][0] == "spectral-norm" and case.every_way() == "refused"
    assert "afterwards" not in case.causes()[-1]["advice"]


def test_one_run_names_both_heads(trial):
    def build(classes, points):
        return Holder(net=Net(classes), keypoints=nn.Conv2d(6, points, 1), tail=nn.Linear(2, 2))

    case = trial(build(3, 17), build(10, 4), None)
    assert case.summary() == [("head-replaced", "likely")] * 2
    case.run_cli("diff", case.path, *case.target, *(w for c in case.causes() for w in c["flags"]))


def test_one_run_gives_all_of_the_advice_for_moco(trial):
    encoders = trained(1), trained(2)
    for encoder in encoders:
        encoder.head = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 4))
    moco = Holder(encoder_q=encoders[0], encoder_k=encoders[1])
    moco.register_buffer("queue", torch.ones(4, 9))
    new = Net(10)
    case = trial(moco, new, None, state={"state_dict": nn.DataParallel(moco).state_dict()})

    copies, head = case.causes()

    assert (copies["code"], head["code"]) == ("several-copies", "head-replaced")
    assert case.loaded(adapt=True) == "refused"
    flags = *pasted(copies["advice"], "--select", 1), *head["flags"]
    case.run_cli("fix", case.path, *case.target, *flags, "-o", "out.pth")
    assert torch.equal(ckpttool.load("out.pth")["stem.weight"], encoders[0].stem.weight)


def test_a_name_outside_the_chosen_copy_is_free_for_a_rename(trial):
    def encoder(last):
        layers = {"stem": nn.Linear(4, 5), "mix": nn.Linear(5, 6), last: nn.Linear(6, 3)}
        return nn.Sequential(OrderedDict(layers))

    both = Holder(enc_q=encoder("head"), enc_k=encoder("head"), fc=nn.Linear(6, 3))
    case = trial(both.enc_q, encoder("fc"), torch.randn(8, 4), state=both.state_dict())

    copies, renamed = case.causes()

    assert (copies["code"], renamed["code"]) == ("several-copies", "renamed")
    flags = *pasted(copies["advice"], "--select", 1), *renamed["flags"]
    assert case.fixed(*case.target, *flags) == "right"


def test_rules_for_many_blocks_are_patterns(trial):
    case = trial(filled(Transformer("bert", depth=24)), Transformer(depth=24), TOKENS)
    (cause,) = case.causes()
    assert len(shlex.join(cause["flags"])) < 1500 and len(cause["steps"][0]["rename"]) < 15
    said = case.run_cli("diff", case.path, *case.target, expect=1).stdout
    assert "--auto" in said and "--save-recipe" in said and max(map(len, said.splitlines())) < 320
    assert case.pasted() == "right"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Transformer, lambda: Transformer(width=16)),
        (Transformer, lambda: Transformer(shared=1)),
        (lambda: Transformer(depth=1), lambda: Transformer(depth=1, shared=1)),
        (lambda: nn.LSTM(3, 6), lambda: nn.LSTM(3, 8)),
        (
            lambda: linears("a", "fc", widths=[6, 5, 3]),
            lambda: linears("a", "fc", widths=[6, 7, 3]),
        ),
        (
            lambda: linears("fc1", "fc2", widths=[6, 5, 3]),
            lambda: linears("fc1", "fc2", widths=[6, 7, 4]),
        ),
    ],
)
def test_another_width_is_no_new_head(trial, old, new):
    case = trial(old(), new(), None)
    assert [code for code, _ in case.summary()] == ["other-size"]
    assert case.loaded(adapt=True) == "refused"


@pytest.mark.parametrize("step", [1, -1])
def test_another_depth_is_no_new_head(trial, step):
    short, long = linears("0", "2", widths=[6, 9, 3]), linears("0", "2", "4", widths=[6, 9, 9, 3])
    case = trial(*(short, long)[::step], None)
    assert [(cause["code"], cause["flags"]) for cause in case.causes()] == [("block-count", [])]


def test_flags_are_folded_where_a_number_moves_by_an_offset(trial):
    places = [(stage, block) for stage in range(2) for block in range(9)]
    old = filled(linears(*(f"stages.{s}.blocks.{b}.lin" for s, b in places)))
    case = trial(old, linears(*(f"layer{s + 1}.{b}.fc" for s, b in places)), ROWS)
    (cause,) = case.causes()
    assert cause["steps"] == [{"rename": "stages.{n}.blocks.{m}.lin", "to": "layer{n+1}.{m}.fc"}]
    assert cause["flags"].count("--rename") == 2 and case.pasted() == "right"


def side_by_side(*paths, inputs=(6, 6), outputs=3):
    layers = {path: nn.Linear(size, outputs) for path, size in zip(paths, inputs, strict=True)}
    return Chain({"body": nn.Linear(5, 6), **layers})


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "outputs", "certainty"),
    [
        ("fc21 fc22", "logvar mu", 3, "guess"),
        ("fc21 fc22", "logvar mu", 6, "guess"),
        ("one other", "this that", 3, "guess"),
        ("out1 out2", "outs.0 outs.1", 3, "guess"),
        ("a_head b_head", "x_head y_head", 6, "guess"),
        ("smooth1 smooth2", "smooth.0 smooth.1", 6, "guess"),
        ("fc_mu fc_var", "logvar mean", 3, "likely"),
        ("out1 out2", "head1 head2", 3, "likely"),
    ],
)
def test_only_names_pair_parallel_layers(trial, old, new, outputs, certainty, is_sorted):
    models = (side_by_side(*paths.split(), outputs=outputs) for paths in (old, new))
    assert trial(*models, None, is_sorted=is_sorted).summary() == [("renamed", certainty)]


@pytest.mark.parametrize("mixers", ["mix1 mix2 mix3", "mix.0 mix.1 mix.2"])
def test_one_list_numbered_the_other_way_puts_the_others_in_doubt(trial, mixers):
    old = side_by_side("side1", "side2", "side3", "mix1", "mix2", "mix3", inputs=[4, 5, 6, 3, 3, 3])
    new = side_by_side("side.0", "side.1", "side.2", *mixers.split(), inputs=[6, 5, 4, 3, 3, 3])
    assert trial(old, new, None).summary() == [("renamed", "guess")]
