"""`ckpttool.compare`: the verdict, the numbers, and the layer that it names."""

import copy
import dataclasses
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ckpttool
from ckpttool import CheckpointWarning
from tests.oracle import assert_identical, snapshot
from tests.port.models import Convolutional, InOut, Language, chain, images, rows, tokens, trained


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def codes(found):
    return [note.code for note in found.notes]


def twin(old, new, x):
    ckpttool.port(old, new, x)
    return new


def test_the_numbers_are_those_of_the_outputs():
    a, b, x = trained(chain(*"ab")), trained(chain(*"ab"), 1), rows()
    found = ckpttool.compare(a, b, x)
    with torch.no_grad():
        gap, changed = (a(x) - b(x)).abs().max(), (a(x).argmax(1) != b(x).argmax(1)).sum()
        assert (found.max_abs, found.relative) == pytest.approx(
            [float(gap), float(gap / b(x).abs().max())]
        )
    assert (found.ok, found.first_layer) == (False, "a")
    assert f"{changed} of 5 top" in str(found)
    assert ckpttool.compare(a, b, x, tolerance=found.relative * 1.01).judged.verdict != "differs"
    with pytest.raises(TypeError):
        bool(found)


def test_equal_models_agree():
    a = trained(Language())
    found = ckpttool.compare(a, copy.deepcopy(a), tokens())
    assert (found.ok, found.max_abs, found.relative, found.first_layer) == (True, 0, 0, None)


def transpose(layer):
    weight = next(p for p in layer.parameters() if p.ndim == 2)
    weight.data = weight.data.T.contiguous()


FAULTS = {
    "mlp.activation": lambda block: setattr(block.mlp, "activation", nn.ReLU()),
    "attention.out": lambda block: transpose(block.attention.out),
    "second": lambda block: setattr(block.second, "eps", 0.1),
    "attention": lambda block: setattr(block.attention, "rotary", "pairs"),
    "mlp.narrow": lambda block: [*block.mlp.narrow.parameters()][1].data[:2].add_(1),
}
WRITTEN = {
    "the same code": {},
    "fused by head": {"name": "h", "layout": "heads", "mlp": "interleaved", "linear": InOut},
    "sequence first": {"name": "h", "layout": "blocks", "order": "kvq"},
}


@pytest.mark.parametrize("faulty", "ab")
@pytest.mark.parametrize("written", WRITTEN)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_is_found_by_content_on_either_side(fault, written, faulty):
    b = trained(Language(depth=4))
    a = twin(b, Language(depth=4, **WRITTEN[written]), tokens())
    assert ckpttool.compare(a, b, tokens()).ok
    model = {"a": a, "b": b}[faulty]
    FAULTS[fault](getattr(model, model.name)[2])

    found = ckpttool.compare(a, b, tokens())

    assert (found.ok, found.first_layer) == (False, f"{a.name}.2.{fault}")
    assert codes(found) == ["sudden-gap"]


class Last(nn.Module):
    """A 1x1 convolution and an activation, computed with the channels last."""

    def __init__(self, conv, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(3, 3), activation
        self.linear.load_state_dict({"weight": conv.weight.flatten(1), "bias": conv.bias})

    def forward(self, x):
        return self.activation(self.linear(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_memory_layout_is_no_difference(dtype):
    convs = [trained(nn.Conv2d(3, 3, 1), seed) for seed in range(4)]
    first = nn.Sequential(*(nn.Sequential(conv, nn.Tanh()) for conv in convs))
    last = nn.Sequential(*(Last(conv, nn.Tanh()) for conv in convs)).to(dtype)

    def forward(model, x):
        return model(x) if model is first else model(x.movedim(1, -1).contiguous()).movedim(-1, 1)

    assert ckpttool.compare(last, first, images(), forward=forward).ok
    last[2].activation = nn.ReLU()
    assert ckpttool.compare(last, first, images(), forward=forward).first_layer == "2.activation"


def test_a_folded_batchnorm_agrees_and_hides_no_later_fault():
    model = trained(Convolutional())
    folded = copy.deepcopy(model)
    for branch in (folded.left, folded.right):
        branch[0], branch[1] = nn.utils.fuse_conv_bn_eval(branch[0], branch[1]), nn.Identity()
    assert ckpttool.compare(model, folded, images()).ok
    folded.right[2] = nn.ELU()
    assert ckpttool.compare(model, folded, images()).first_layer == "right.2"
    assert ckpttool.compare(folded, model, images()).first_layer == "right.2"


def test_permuted_rows_are_blamed_on_their_own_layer():
    b = trained(chain(*"abc"))
    a = copy.deepcopy(b)
    a.b.load_state_dict({key: value.flip(0) for key, value in b.b.state_dict().items()})
    assert ckpttool.compare(a, b, rows()).first_layer == "b"


def test_a_harmless_difference_is_not_blamed_for_a_later_fault():
    b = trained(Language(depth=4))
    a = copy.deepcopy(b)
    a.blocks[0].first.eps = 1.02e-5
    assert ckpttool.compare(a, b, tokens()).ok
    transpose(a.blocks[3].attention.out)
    assert ckpttool.compare(a, b, tokens()).first_layer == "blocks.3.attention.out"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_told_from_a_step(dtype):
    full, x = trained(Language()), tokens()
    half = copy.deepcopy(full).to(dtype)
    assert codes(found := ckpttool.compare(half, full, x)) == [] and found.ok
    assert codes(ckpttool.compare(half, full, x, tolerance=1e-4)) == ["gradual-gap"]
    assert ckpttool.compare(copy.deepcopy(half).float(), full, x).ok
    transpose(half.blocks[1].attention.out)
    found = ckpttool.compare(half, full, x)
    assert (codes(found), found.first_layer) == (["sudden-gap"], "blocks.1.attention.out")


Pair = namedtuple("Pair", "logits hidden")


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor
    logits: torch.Tensor


SHAPES = {
    "tensor": lambda y: y,
    "tuple": lambda y: (y, [y.sum(1)]),
    "mapping": lambda y: OrderedDict(hidden=y * 2, logits=y),
    "named tuple": lambda y: Pair(y, y * 2),
    "dataclass": lambda y: Record(y * 2, y),
    "object": lambda y: SimpleNamespace(logits=y),
    "array": lambda y: y.numpy(),
}


@pytest.mark.filterwarnings("ignore:only . returns")
@pytest.mark.parametrize("theirs", SHAPES)
@pytest.mark.parametrize("ours", SHAPES)
def test_any_kind_of_output_stands_against_any_other(ours, theirs):
    a, b = trained(chain("a")), trained(chain("a"))

    def forward(model, x):
        return SHAPES[ours if model is a else theirs](model(x))

    assert ckpttool.compare(a, b, rows(), forward=forward).ok
    a.a.bias.data += 1
    assert not ckpttool.compare(a, b, rows(), forward=forward).ok


def with_outputs(ours, theirs):
    a, b = trained(chain("a")), trained(chain("a"))
    return ckpttool.compare(a, b, rows(), forward=lambda m, x: (ours if m is a else theirs)(m(x)))


def test_every_output_is_judged_on_its_own_scale():
    assert not with_outputs(lambda y: (y * 1e6, y), lambda y: (y * 1e6, y + 0.1)).ok
    assert not with_outputs(lambda y: (y, y.argmax(1)), lambda y: (y, y.argmin(1))).ok
    assert not with_outputs(lambda y: (y, y), lambda y: (y, y[:2])).ok
    assert not with_outputs(lambda y: y, lambda y: y.T).ok
    assert not with_outputs(lambda y: y[:0], lambda y: y).ok


def test_an_output_without_a_partner_gets_a_warning():
    with pytest.warns(CheckpointWarning):
        found = with_outputs(lambda y: {"logits": y, "more": y.sum(0)}, lambda y: y)
    assert found.ok and codes(found) == ["unpaired-outputs"]


@pytest.mark.parametrize("low", [-torch.inf, -1e9])
def test_masked_scores_neither_spoil_nor_hide_a_gap(low):
    def masked(y):
        return y.masked_fill(torch.eye(5, 6, dtype=torch.bool), low)

    assert with_outputs(masked, masked).ok
    assert not with_outputs(masked, lambda y: masked(y + 0.1)).ok
    assert not with_outputs(masked, lambda y: y).ok


def test_nan_proves_nothing():
    a = trained(chain(*"abc"))
    a.b.bias.data[0] = torch.nan
    for pair, layer in (((a, a), "b"), ((trained(chain(*"abc")), a), None)):
        found = ckpttool.compare(*pair, rows())
        assert (found.ok, found.first_layer, codes(found)) == (False, layer, ["nan-outputs"])


@pytest.mark.parametrize("x", [rows, lambda: torch.zeros(1, 6)])
def test_outputs_that_ignore_the_input_prove_nothing(x):
    a, b = trained(chain(*"ab")), trained(chain(*"ab"))
    assert ckpttool.compare(a, b, x()).ok
    a.a.weight.data += 1
    a.b.weight.data.zero_(), b.b.weight.data.zero_()
    found = ckpttool.compare(a, b, x())
    assert (found.ok, found.max_abs, codes(found)) == (False, 0, ["constant-outputs"])


def test_outputs_that_rounding_drowns_prove_nothing():
    assert with_outputs(lambda y: y + 1e4, lambda y: y + 1e4).ok
    found = with_outputs(lambda y: (y + 200).bfloat16(), lambda y: y + 200)
    assert not found.ok and codes(found) == ["drowned-outputs"]


def test_a_second_input_keeps_masks_and_changes_what_order_cannot():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(19, 4)

        def forward(self, ids, mask):
            assert mask[0].all() and not mask[1, 3:].any()
            return (self.words(ids) * mask[..., None]).sum((0, 1))

    mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])
    assert ckpttool.compare(bag := Bag(), bag, {"ids": tokens(), "mask": mask}).ok


def test_both_models_come_back_as_they_were():
    a = trained(Convolutional()).train()
    b, before = copy.deepcopy(a), snapshot(a)
    b.left.eval()
    assert ckpttool.compare(a, b, (images(), "labels")).ok
    assert a.training and a.left[1].training and b.right.training and not b.left[1].training
    assert_identical(a.state_dict(), before), assert_identical(b.state_dict(), before)


def test_the_report_fits_a_screen_and_names_stay_text():
    names = [f"layer{n}\x1b[2J" + "x" * 60 for n in range(90)]
    b = trained(chain(*names, activation=nn.Identity))
    a = copy.deepcopy(b)
    transpose(a[80])
    lines = str(ckpttool.compare(a, b, rows())).splitlines()
    assert len(lines) <= 24 and "\x1b" not in "".join(lines)
    chart = lines[lines.index("") :]
    assert max(map(len, chart)) <= 80 and sum("layer40" in line for line in chart) == 1


class Slotted:
    __slots__ = ("mean",)

    def __init__(self, mean):
        self.mean = mean


@pytest.mark.parametrize(
    "wrap", [lambda y: torch.distributions.Normal(y, 1), lambda y: SimpleNamespace(mean=y), Slotted]
)
def test_tensors_inside_any_object_are_compared(wrap):
    assert with_outputs(lambda y: (wrap(y), y), lambda y: (wrap(y), y)).ok
    assert not with_outputs(lambda y: (wrap(-y), y), lambda y: (wrap(y), y)).ok


def test_integers_count_by_how_many_differ():
    def ids(y):
        return (y * 100).long() + 10**6

    assert with_outputs(lambda y: ids(y) + 1, ids).relative == 1
    assert with_outputs(lambda y: ids(y) * (torch.arange(6) > 0), ids).relative == pytest.approx(
        1 / 6
    )


def test_a_step_that_is_left_out_is_blamed_where_it_should_be():
    b = trained(Language())
    a = copy.deepcopy(b)
    block = a.blocks[1]
    block.forward = lambda x: block.mlp(block.second(x + block.attention(block.first(x))))
    assert ckpttool.compare(a, b, tokens()).first_layer == "blocks.1"
    a = copy.deepcopy(b := trained(chain(*"abc")))
    a.after_b = nn.Identity()
    assert ckpttool.compare(a, b, rows()).first_layer == "after_b"


def test_a_large_gap_gets_no_hint_to_accept_it():
    b = trained(Language(depth=6))
    a = copy.deepcopy(b).bfloat16()
    for parameter in a.parameters():
        parameter.data *= 1 + 0.03 * torch.randn_like(parameter)
    found = ckpttool.compare(a, b, tokens())
    assert codes(found) == ["gradual-gap"] and "tolerance=" not in str(found)


def test_an_embedding_that_shortens_its_rows_comes_back_too():
    model = nn.Embedding(19, 4, max_norm=0.5)
    before = snapshot(model)
    assert ckpttool.compare(model, copy.deepcopy(model), tokens()).ok
    ckpttool.port(model, other := nn.Embedding(19, 4, max_norm=0.5), tokens())
    assert_identical(model.state_dict(), before), assert_identical(other.state_dict(), before)
