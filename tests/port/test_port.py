"""`ckpttool.port`, judged by the outputs of other weights on another input."""

import contextlib
import copy
import random
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ckpttool
from ckpttool import CheckpointError, CheckpointWarning
from tests.oracle import assert_identical, snapshot
from tests.port import models
from tests.port.models import (
    Convolutional,
    Decoder,
    Einsum,
    HandNorm,
    InOut,
    Language,
    Pointwise,
    Recurrent,
    chain,
    images,
    rows,
    tokens,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::ckpttool.CheckpointWarning")


def assert_equivalent(new, old, x):
    with torch.no_grad():
        wanted = old.eval()(x)
        assert_close(new.eval()(x), wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))


def ported(make_old, make_new, make_input):
    """Port, and check both the loaded model and the recipe on a fine-tune."""
    torch.manual_seed(0)
    old, new = trained(make_old()), make_new()
    recipe = ckpttool.port(old, new, make_input())
    assert_equivalent(new, old, make_input())
    tuned, fresh = trained(make_old(), seed=1), make_new()
    fresh.load_state_dict(ckpttool.load(tuned.state_dict(), recipe=recipe), strict=True)
    assert_equivalent(fresh, tuned, make_input())
    return recipe


def refusal(old, new, x, **options):
    before = snapshot(new)
    with pytest.raises(CheckpointError) as raised:
        ckpttool.port(old, new, x, **options)
    assert raised.value.code == "not-equivalent"
    assert_identical(new.state_dict(), before)
    return raised.value


FEW, PAIRED, HALVED = {"heads": 6, "kv_heads": 2}, {"rotary": "pairs"}, {"rotary": "halves"}
LANGUAGES = {
    "renamed": ({}, {"name": "layers"}),
    "transposed": ({}, {"linear": InOut}),
    "reshaped": ({"layout": "blocks"}, {"linear": Einsum, "table": False}),
    "pointwise": ({}, {"linear": Pointwise}),
    "another order": ({"order": "kvq"}, {"order": "vqk"}),
    "fused": ({"order": "vkq"}, {"layout": "blocks", "order": "kqv"}),
    "fused in another order": ({"layout": "blocks"}, {"layout": "blocks", "order": "vqk"}),
    "head by head": ({}, {"layout": "heads", "order": "kqv"}),
    "heads against blocks": ({"layout": "heads"}, {"layout": "blocks", "linear": InOut}),
    "fewer heads of k and v": (FEW, FEW | {"layout": "heads"}),
    "both fused, with fewer heads": (FEW | {"layout": "blocks"}, FEW | {"layout": "heads"}),
    "rotary": (PAIRED, HALVED | {"order": "vkq"}),
    "rotary, fused": (PAIRED | {"layout": "blocks"}, HALVED | {"layout": "blocks"}),
    "rotary, by head": (PAIRED | {"layout": "heads"}, HALVED),
    "rotary in part": (PAIRED | {"share": 0.5}, HALVED | {"share": 0.5, "layout": "heads"}),
    "rotary after a norm": (PAIRED | {"head_norm": True}, HALVED | {"head_norm": True}),
    "torch's attention": ({"order": "kvq"}, {"layout": "torch"}),
    "torch's attention, by head": ({"layout": "heads"}, {"layout": "torch"}),
    "gate and up": ({}, {"mlp": "up-gate"}),
    "gate and up, interleaved": ({"mlp": "gate-up"}, {"mlp": "interleaved"}),
    "a norm by hand": ({}, {"norm": HandNorm}),
    "tied": ({"tied": True}, {"tied": True, "name": "layers", "table": False}),
}
OTHERS = {
    "channels last": (Convolutional, partial(Convolutional, last=True), images),
    "patches by hand": (Convolutional, partial(Convolutional, patches=True), images),
    "padding apart": (Convolutional, partial(Convolutional, padded=True), images),
    "branches swapped": (Convolutional, partial(Convolutional, swapped=True), images),
    "a cell": (Recurrent, partial(Recurrent, cell=True), rows),
    "learnt queries": (Decoder, partial(Decoder, own=True), rows),
    "names that mislead": (partial(chain, *"abc"), partial(chain, *"cab"), rows),
    "square and transposed": (partial(chain, *"ab"), partial(chain, *"ab", linear=InOut), rows),
}
PAIRS = OTHERS | {
    name: (partial(Language, **old), partial(Language, **new), tokens)
    for name, (old, new) in LANGUAGES.items()
}


@pytest.mark.parametrize("direction", [1, -1], ids=["there", "back"])
@pytest.mark.parametrize("name", PAIRS)
def test_each_kind_of_change_is_found(name, direction):
    *pair, make_input = PAIRS[name]
    ported(*pair[::direction], make_input)


@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_of_changes(seed):
    ported(*mixture(seed), tokens)


def mixture(seed):
    draw = random.Random(seed).choice
    shared = {**draw([{}, FEW]), "head_norm": draw([False, False, True])}
    pairings = draw([[None], ["pairs", "halves"]])
    return [
        partial(
            Language,
            name=draw(["blocks", "h"]),
            depth=2,
            table=draw([True, False]),
            mlp=draw(["apart", "gate-up", "up-gate", "interleaved"]),
            norm=draw([nn.LayerNorm, HandNorm]),
            layout=draw(["apart", "apart", "blocks", "heads"]),
            order=draw(["qkv", "qkv", "kqv", "vkq", "qvk"]),
            linear=draw([nn.Linear, InOut, Pointwise, Einsum]),
            rotary=draw(pairings),
            **shared,
        )
        for _ in range(2)
    ]


def test_the_recipe_does_not_grow_with_depth():
    def recipe(depth):
        new = partial(Language, "h", depth, layout="heads", linear=InOut)
        return ported(partial(Language, depth=depth), new, tokens)

    assert recipe(2) == recipe(11)


def test_a_tie_is_undone_but_not_made_up():
    ported(partial(Language, tied=True), Language, tokens)
    assert "head" in str(
        refusal(trained(Language(depth=0)), Language(depth=0, tied=True), tokens())
    )


def without_bias(*ends):
    def make():
        model = Language(rotary="pairs")
        for name, layer in model.named_modules():
            if name.endswith(ends):
                layer.bias = None
        return model

    return make


@pytest.mark.parametrize("new", [{}, {"layout": "heads", "mlp": "interleaved", "linear": InOut}])
@pytest.mark.parametrize("ends", [("parts.1",), ("parts.0", "parts.1", "parts.2", "out", "wide.1")])
def test_a_bias_that_only_the_new_layer_has_is_zero(ends, new):
    recipe = ported(without_bias(*ends), partial(Language, rotary="halves", **new), tokens)
    assert sum("zeros" in step for step in recipe) <= len(ends)


def test_a_bias_that_only_the_old_layer_has_cannot_be_dropped():
    error = refusal(
        trained(chain(*"ab")), chain(*"ab", linear=partial(nn.Linear, bias=False)), rows()
    )
    assert error.layer == "a"


def test_fresh_weights_do_not_hide_a_wrong_mapping():
    old, new = Language(order="kqv"), Language(layout="heads", norm=HandNorm)
    for key, value in old.state_dict().items():
        if ".out." in key or key == "head.weight":
            value.zero_()
    recipe = ckpttool.port(old, new, tokens())
    ckpttool.load_into(new, trained(old).state_dict(), recipe=recipe)
    assert_equivalent(new, old, tokens())


@pytest.mark.parametrize("old", ["listed", "stacked"])
@pytest.mark.parametrize("new", ["listed", "stacked"])
def test_idle_experts_are_placed_like_the_others_and_called_unproven(old, new):
    sizes = iter([(1, 9), (200, 9), (200, 9)])

    def many_tokens():
        return torch.randint(models.WORDS, next(sizes))

    with pytest.warns(CheckpointWarning, match=r"mlp\."):
        ported(partial(Language, mlp=old), partial(Language, "h", mlp=new), many_tokens)


def with_parts(model, **parts):
    """Parts that the forward pass never calls."""
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def test_unreached_layers_are_paired_by_the_rules_of_auto():
    old = trained(with_parts(Language(), pooler=nn.Linear(5, 3)))
    new = with_parts(Language("h"), pooler_layer=nn.Linear(5, 3))
    with pytest.warns(CheckpointWarning, match=r"pooler_layer\.weight"):
        ckpttool.port(old, new, tokens())
    assert_identical(new.pooler_layer.state_dict(), old.pooler.state_dict())


@pytest.mark.parametrize("old", [{}, {"x": nn.Linear(5, 3), "y": nn.Linear(5, 3)}])
def test_an_unreached_layer_that_cannot_be_placed_is_an_error(old):
    new = with_parts(Language(), extra=nn.Linear(5, 3))
    assert refusal(trained(with_parts(Language(), **old)), new, tokens()).layer == "extra"


def test_old_weights_without_a_place_are_named():
    with pytest.warns(CheckpointWarning, match=r"pooler\.weight"):
        ported(lambda: with_parts(Language(), pooler=nn.Linear(5, 3)), Language, tokens)


class TwoHeads(nn.Module):
    def __init__(self, names, returns_both):
        super().__init__()
        self.names, self.returns_both = names, returns_both
        for name in names:
            self.add_module(name, nn.Linear(6, 6))

    def forward(self, x):
        outputs = {name: getattr(self, name)(x) for name in self.names}
        return outputs if self.returns_both else outputs["main"]


def test_a_layer_that_runs_but_feeds_no_output_is_not_called_proven():
    old, new = trained(TwoHeads(["aux", "main"], False)), TwoHeads(["main", "aux"], False)
    with pytest.warns(CheckpointWarning, match=r": aux\.weight, aux\.bias;"):
        ckpttool.port(old, new, rows())
    assert_identical(new.state_dict(), old.state_dict(), ordered=False)


def test_every_output_counts():
    old, new = trained(TwoHeads(["aux", "main"], True)), TwoHeads(["main", "aux"], True)
    ckpttool.port(old, new, rows())
    assert_identical(new.state_dict(), old.state_dict(), ordered=False)


UNEQUAL = {
    "activation": ({"activation": nn.Tanh}, "blocks.0.mlp.activation"),
    "heads": ({"heads": 2}, "blocks.0.attention"),
    "no rotary": ({"rotary": "pairs"}, "blocks.0.attention"),
    "a block more": ({"depth": 2}, "blocks.1"),
    "another norm": ({"norm": partial(nn.LayerNorm, bias=False)}, "blocks.0.first"),
}


@pytest.mark.parametrize("name", UNEQUAL)
def test_without_a_mapping_the_first_unexplained_layer_is_named(name):
    options, layer = UNEQUAL[name]
    error = refusal(trained(Language(depth=1)), Language(**{"depth": 1} | options), tokens())
    assert error.layer.startswith(layer) and error.layer in str(error)
    assert (error.matched > 0) == (name != "another norm") and error.matched < error.total


def test_unrelated_models_are_refused():
    refusal(
        trained(chain(*"abc")), nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6)), rows()
    )
    refusal(trained(chain(*"abc")), chain(*"ab"), rows())
    refusal(trained(chain("a")), nn.Linear(6, 2), rows())


def test_a_small_difference_is_named_and_the_hint_accepts_it():
    old = trained(Language(activation=nn.GELU))
    new = Language("h", activation=partial(nn.GELU, "tanh"))
    error = refusal(old, new, x := tokens(), tolerance=1e-5)
    assert error.layer == "h.0.mlp.activation"
    ckpttool.port(old, new, x, tolerance=float(error.hint.split("tolerance=")[1].split()[0]))
    assert_close(new(x), old(x), atol=1e-2, rtol=0)


def test_the_second_input_can_refuse_what_the_first_allowed():
    x, old = rows(), trained(chain("a"))

    def forward(model, batch):
        return model(batch) + (model is not old and not torch.equal(batch, x))

    refusal(old, chain("b"), x, forward=forward)


@pytest.mark.parametrize("spoil", [lambda y: y * torch.nan, torch.ones_like])
def test_outputs_that_prove_nothing_are_refused(spoil):
    refusal(trained(chain("a")), chain("b"), rows(), forward=lambda model, x: spoil(model(x)))


class Tabled(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, table = nn.Linear(6, 6), torch.arange(6.0).sin()
        if kind == "parameter":
            self.causal = nn.Parameter(table, requires_grad=False)
        else:
            self.register_buffer("causal", table, persistent=kind == "saved")

    def forward(self, x):
        return self.layer(x + self.causal)


def test_a_constant_may_be_saved_on_one_side_only():
    ported(partial(Tabled, "saved"), partial(Tabled, "unsaved"), rows)
    old, new = trained(Tabled("unsaved")), Tabled("saved")
    recipe = ckpttool.port(old, new, rows())
    assert ckpttool.load_into(new, trained(old, 1).state_dict(), recipe=recipe).ok
    assert_equivalent(new, old, rows())


def test_a_mapping_that_needs_the_real_weights_says_so():
    old, new = trained(Tabled("parameter")), Tabled("unsaved")
    with pytest.warns(CheckpointWarning) as caught:
        ckpttool.port(old, new, rows())
    assert any("these very weights" in str(one.message) for one in caught)
    assert_equivalent(new, old, rows())


class Restless(nn.Module):
    """It counts its calls, caches a product of its weights, and draws random numbers."""

    def __init__(self, activation=nn.Tanh):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), activation(), nn.Dropout())
        self.gain, self.cache, self.last = nn.Parameter(torch.ones(6)), {}, None
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        self.last = x
        return self.net(x) * self.cache.setdefault("gain", self.gain.exp()) + torch.rand(6)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU], ids=["ported", "refused"])
def test_both_models_come_back_as_they_were(activation):
    old, new, x = trained(Restless()).train(), Restless(activation), rows()
    new.net[1].eval(), new.gain.requires_grad_(False)
    before, generator = (snapshot(old), snapshot(new), x.clone()), torch.get_rng_state()
    memory = [tensor.data_ptr() for model in (old, new) for tensor in model.state_dict().values()]

    with contextlib.nullcontext() if activation is nn.Tanh else pytest.raises(CheckpointError):
        ckpttool.port(old, new, x)

    assert_identical(old.state_dict(), before[0])
    assert_identical(new.state_dict(), before[activation is nn.ReLU])
    assert memory == [t.data_ptr() for model in (old, new) for t in model.state_dict().values()]
    assert all(module.training for module in old.modules()) and new.training
    assert not new.net[1].training and not new.gain.requires_grad and old.gain.requires_grad
    assert (old.cache, new.cache, old.last, new.last) == ({}, {}, None, None)
    assert torch.equal(x, before[2]) and torch.equal(generator, torch.get_rng_state())
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("calls", range(1, 8))
def test_an_interrupt_at_any_run_changes_nothing(calls):
    old, new, left = trained(Convolutional()), Convolutional(last=True), iter(range(calls - 1))
    before = snapshot(old), snapshot(new)

    def forward(model, x):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return model(x)

    with pytest.raises(KeyboardInterrupt):
        ckpttool.port(old, new, images(), forward=forward)
    assert_identical(old.state_dict(), before[0]), assert_identical(new.state_dict(), before[1])


@pytest.mark.parametrize("dtypes", [("bfloat16",) * 2, ("float32", "float16"), ("float64",) * 2])
def test_other_dtypes(dtypes):
    old, new = trained(models.old_language()), models.new_language()
    wanted = copy.deepcopy(new)
    ckpttool.port(old, wanted, tokens())
    old, new = (model.to(getattr(torch, n)) for model, n in zip((old, new), dtypes, strict=True))
    ckpttool.port(old, new, tokens())
    assert_identical(new.state_dict(), wanted.to(getattr(torch, dtypes[1])).state_dict())


def test_wrappers_memory_formats_and_inference_mode():
    def old():
        return nn.DataParallel(Convolutional().to(memory_format=torch.channels_last))

    def new():
        return torch.compile(Convolutional(last=True), backend="eager")

    with torch.inference_mode():
        source, model = trained(old()), new()
        recipe = ckpttool.port(source, model, images())
        assert_equivalent(model._orig_mod, source.module, images())
    assert "module" not in str(recipe) and "_orig_mod" not in str(recipe)


def test_a_scripted_model_is_ported():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old, new = torch.jit.script(trained(chain(*"ab"))), chain(*"ba", linear=InOut)
    ckpttool.port(old, new, rows())
    assert_equivalent(new, old, rows())


def test_bad_arguments():
    def code(*arguments, **options):
        with pytest.raises(CheckpointError) as raised:
            ckpttool.port(*arguments, **options)
        return raised.value.code

    assert code("old.pth", chain("a"), rows()) == "usage"
    assert code(chain("a"), chain("a"), rows(), tolerance=-1) == "usage"
    assert code(chain("a"), chain("a").to("meta"), rows()) == "meta-model"
    assert code(chain("a"), chain("a"), "text") == "bad-batch"
    assert code(chain("a"), chain("a"), rows(), forward=lambda model, x: None) == "no-outputs"
    with pytest.raises(RuntimeError, match="shapes"):
        ckpttool.port(chain("a"), nn.Linear(2, 6), rows())


class Heads(nn.Module):
    """A Linear for each of q, k and v in each head, as teaching code has it."""

    def __init__(self):
        super().__init__()
        names = "key", "query", "value"
        self.heads = nn.ModuleList(
            nn.ModuleDict({n: nn.Linear(24, 8) for n in names}) for _ in range(3)
        )
        self.out = nn.Linear(24, 24)

    def forward(self, x):
        mixed = [
            (h["query"](x) @ h["key"](x).mT / 8**0.5).softmax(-1) @ h["value"](x)
            for h in self.heads
        ]
        return self.out(torch.cat(mixed, -1))


class JoinedBias(models.Attention):
    """It keeps the biases of q, k and v apart, and joins them in each pass."""

    def __init__(self):
        super().__init__("blocks")
        self.matrix = self._modules.pop("fused").weight
        self.biases = nn.ParameterList(torch.zeros(24) for _ in range(3))

    def fused(self, x):
        return nn.functional.linear(x, self.matrix, torch.cat([*self.biases]))


def sequences():
    return torch.randn(2, 5, 24)


@pytest.mark.parametrize("layout", ["apart", "torch"])
def test_a_matrix_for_each_head(layout):
    ported(Heads, partial(models.Attention, layout), sequences)
    ported(partial(models.Attention, layout), Heads, sequences)


def test_a_bias_that_is_joined_in_each_pass():
    ported(partial(models.Attention, "torch"), JoinedBias, sequences)


class Mixture(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.router = style, nn.Linear(6, 4)
        if style == "listed":
            self.e = nn.ModuleList(chain("0", "2") for _ in range(4))
        else:
            self.w1, self.w2 = (nn.Parameter(torch.randn(4, 6, 6)) for _ in range(2))
            self.b1, self.b2 = (nn.Parameter(torch.randn(4, 6)) for _ in range(2))

    def forward(self, x):
        chosen = self.router(x).argmax(-1)
        if self.style == "listed":
            result = torch.zeros_like(x)
            for number in chosen.unique().tolist():
                result[chosen == number] = self.e[number](x[chosen == number])
            return result
        if self.style == "dense":
            layers = zip(self.w1, self.b1, self.w2, self.b2, strict=True)
            every = [((x @ w + b).tanh() @ v + c).tanh() for w, b, v, c in layers]
            return torch.stack(every)[chosen, range(len(x))]
        for weight, bias in ((self.w1, self.b1), (self.w2, self.b2)):
            x = (torch.einsum("bi,bio->bo", x, weight[chosen]) + bias[chosen]).tanh()
        return x


@pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("style", ["gathered", "dense"])
def test_experts_that_get_other_tokens_are_known_by_their_numbers(style, direction):
    pair = partial(Mixture, "listed"), partial(Mixture, style)
    ported(*pair[::direction], lambda: torch.randn(60, 6))


@pytest.mark.parametrize("dummy", [torch.ones(1, 6), torch.zeros(2, 6), torch.tensor([[3, 4]])])
def test_a_dummy_input_does_not_hide_a_wrong_mapping(dummy):
    old = trained(Language(**PAIRED, order="kqv"))
    old.places.weight.data.zero_()
    ckpttool.port(old, new := Language(**HALVED, layout="blocks"), dummy.long())
    assert_equivalent(new, old, tokens())
    old, new = trained(models.Attention(order="kqv")), models.Attention("torch")
    ckpttool.port(old, new, torch.ones(2, 5, 24))
    assert_equivalent(new, old, sequences())


@pytest.mark.parametrize("layout", ["blocks", "torch"])
def test_attention_over_one_position_is_settled_on_more(layout):
    old, new = trained(Heads()), models.Attention(layout)
    ckpttool.port(old, new, torch.randn(2, 1, 24))
    assert_equivalent(new, old, sequences())
    old, new = trained(models.Attention(order="kqv")), models.Attention(layout, order="vqk")
    ckpttool.port(old, new, torch.randn(2, 1, 24))
    assert_equivalent(new, old, sequences())


def test_outputs_of_one_shape_are_not_crossed_in_silence():
    old, new = trained(TwoHeads(["mu", "logvar"], True)), TwoHeads(["log_var", "mean"], True)
    with pytest.raises(CheckpointError) as raised:
        ckpttool.port(old, new, rows())
    assert raised.value.code == "ambiguous-outputs"

    def forward(model, x):
        return tuple(model(x).values())[:: 1 if model is old else -1]

    ckpttool.port(old, new, rows(), forward=forward)
    assert_identical(new.mean.state_dict(), old.mu.state_dict())
    with pytest.warns(CheckpointWarning):
        found = ckpttool.compare(
            new, old, rows(), forward=lambda m, x: forward(m, x) if m is new else m(x)
        )
    assert [note.code for note in found.notes] == ["outputs-by-order"]


def test_an_empty_batch_proves_nothing():
    for run in (ckpttool.port, ckpttool.compare):
        with pytest.raises(CheckpointError) as raised:
            run(chain("a"), chain("a", activation=nn.ReLU), torch.zeros(0, 6))
        assert raised.value.code == "no-outputs"


def test_a_neutral_buffer_of_the_new_model_keeps_its_values():
    old, new = trained(nn.Linear(6, 6)), Tabled("saved")
    new.causal.zero_()
    ckpttool.port(old, new, rows())
    assert_equivalent(new, old, rows())


def test_a_silent_layer_is_no_way_past_a_difference():
    old = trained(Language(depth=2))
    old.blocks[0].attention.out = nn.Sequential(old.blocks[0].attention.out, nn.Tanh())
    assert refusal(old, Language(depth=2), tokens()).layer.startswith("blocks.0")


class Grid(nn.Module):
    def __init__(self, *names, is_square=False):
        super().__init__()
        self.names, self.is_square = names, is_square
        self.tables = nn.ModuleDict({name: nn.Embedding(6, 3) for name in names})

    def forward(self, x):
        assert x.shape[1] == x.shape[2] or not self.is_square
        for name in self.names:
            axis = 1 if name in ("a", "down") else 2
            x = x * self.tables[name](torch.arange(x.shape[axis])).sum(0)
        return x


@pytest.mark.parametrize("names", [("across", "down"), ("down", "across")])
@pytest.mark.parametrize("shape", [(2, 4, 4, 3), (2, 3, 3, 3), (2, 1, 1, 3)])
def test_weights_that_a_square_lets_swap_places_are_settled_on_an_oblong(names, shape):
    old, new = trained(Grid("a", "b")), Grid(*names)
    ckpttool.port(old, new, torch.randn(shape))
    assert_equivalent(new, old, torch.randn(2, 6, 3, 3))
    refusal(trained(Grid("a", "b", is_square=True)), Grid(*names), torch.randn(shape))


class Pooled(nn.Module):
    """The mean over all places cannot tell height from width, if they are as many."""

    def __init__(self, is_turned):
        super().__init__()
        self.is_turned, self.table = is_turned, nn.Parameter(torch.randn(8, 8, 3))
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        x = self.conv(x.mT).mT if self.is_turned else self.conv(x)
        table = self.table.transpose(0, 1) if self.is_turned else self.table
        return x.mean((2, 3)) + table[: x.shape[2], : x.shape[3]].tanh().mean((0, 1))


@pytest.mark.parametrize("side", [1, 3, 4])
def test_a_square_hides_no_transpose(side):
    old, new = trained(Pooled(False)), Pooled(True)
    ckpttool.port(old, new, torch.randn(2, 3, side, side))
    assert_equivalent(new, old, torch.randn(2, 3, 7, 5))


def test_models_that_differ_at_another_shape_get_a_warning():
    old, new = trained(Pooled(False)), Pooled(False)

    def forward(model, x):
        return model(x) + (model is new and x.shape[2] != x.shape[3])

    with pytest.warns(CheckpointWarning):
        ckpttool.port(old, new, torch.randn(2, 3, 4, 4), forward=forward)


class Bilinear(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(6, 6) for name in names})

    def forward(self, x):
        first, second = self.parts.values()
        return first(x) * second(x)


def test_factors_that_may_swap_on_any_input_are_ported():
    with pytest.warns(CheckpointWarning):
        ported(partial(Bilinear, *"ab"), partial(Bilinear, *"cd"), rows)


class Memory(nn.Module):
    def __init__(self, is_cell):
        super().__init__()
        self.inner = nn.LSTMCell(24, 5) if is_cell else nn.LSTM(24, 5, batch_first=True)

    def forward(self, x):
        if isinstance(self.inner, nn.LSTM):
            return self.inner(x)[0][:, -1]
        state = None
        for step in x.unbind(1):
            state = self.inner(step, state)
        return state[0]


@pytest.mark.parametrize("direction", [1, -1])
def test_an_lstm_that_a_library_would_run_as_one_operation(direction):
    ported(*(partial(Memory, True), partial(Memory, False))[::direction], sequences)
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


def test_loading_code_of_the_new_model_cannot_spoil_the_port():
    def double(state, prefix, *rest):
        state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]

    old, new = trained(nn.Linear(6, 6)), nn.Linear(6, 6)
    new._register_load_state_dict_pre_hook(double)
    with pytest.warns(CheckpointWarning, match="loading code"):
        ckpttool.port(old, new, rows())
    assert_equivalent(new, old, rows())


def test_layers_that_both_models_share_are_not_overwritten():
    old = trained(chain(*"ab"))
    before = snapshot(old)
    assert all("expect" in step for step in ckpttool.port(old, old, rows()))
    with pytest.raises(CheckpointError) as raised:
        ckpttool.port(old, nn.Sequential(old.b, nn.Tanh(), old.a, nn.Tanh()), rows())
    assert raised.value.code == "usage"
    assert_identical(old.state_dict(), before)
