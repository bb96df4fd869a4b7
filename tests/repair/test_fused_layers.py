"""A fused layer is taken for whole blocks only where known names, or the model's code, show it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.repair.zoo import Chain, filled

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-2, 2, 80).view(2, 5, 8).cos()

CUTS = {
    "chunk": lambda x: [part.unflatten(-1, (2, 4)) for part in x.chunk(3, -1)],
    "copied": lambda x: x.unflatten(-1, (3, 2, 4)).movedim(2, 0).contiguous(),
    "by head": lambda x: x.unflatten(-1, (2, 3, 4)).unbind(3),
    "interleaved": lambda x: x.unflatten(-1, (2, 4, 3)).unbind(-1),
    "backwards": lambda x: CUTS["chunk"](x)[::-1],
}


class Attention(nn.Module):
    """Fused if it has a `cut`. With `biases`, it keeps one for each of those letters, as BEiT."""

    def __init__(self, cut=None, names=("qkv", "out"), biases=""):
        super().__init__()
        self.cut, self.names, self.biases = cut, names, biases
        for role in biases:
            self.register_parameter(f"{role}_bias", nn.Parameter(torch.zeros(8)))
        for name in names[:1] if cut else "qkv":
            self.add_module(name, nn.Linear(8, 24 if cut else 8, bias=not biases))
        self.add_module(names[1], nn.Linear(8, 8))

    def forward(self, x):
        if self.cut:
            fused = self.get_submodule(self.names[0])(x)
            biases = [getattr(self, f"{role}_bias", torch.zeros(8)) for role in "qkv"]
            parts = CUTS[self.cut](fused + torch.cat(biases))
        else:
            parts = [layer(x).unflatten(-1, (2, 4)) for layer in (self.q, self.k, self.v)]
        mixed = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
        return self.get_submodule(self.names[1])(mixed.transpose(1, 2).flatten(2))


def blocks(*arguments, **options):
    return Chain({f"blocks.{n}.attn": Attention(*arguments, **options) for n in range(2)})


TIMM = "qkv", "proj"


@pytest.mark.parametrize("names", [("qkv", "out"), TIMM])
@pytest.mark.parametrize("cut", CUTS)
def test_the_models_code_has_the_first_word(trial, cut, names):
    case = trial(filled(blocks()), blocks(cut, names), X)
    state = torch.random.get_rng_state()
    assert case.every_way() == ("right" if cut in ("chunk", "copied") else "refused")
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.parametrize(
    ("names", "outcome"),
    [(TIMM, "right"), (("qkv", "out"), "refused"), (("qkv_proj", "o_proj"), "refused")],
)
@pytest.mark.parametrize("new", [blocks, lambda: blocks("chunk", ("to_qkv", "to_out"))])
def test_a_file_needs_the_names_of_a_known_implementation(trial, names, outcome, new):
    assert trial(filled(blocks("chunk", names)), new(), X).every_way() == outcome


@pytest.mark.parametrize("biases", ["qv", "qkv"])
@pytest.mark.parametrize("cut", ["chunk", None])
def test_biases_for_queries_and_values_are_joined(trial, biases, cut):
    case = trial(filled(blocks("chunk", TIMM, biases)), blocks(cut, TIMM), X)
    assert case.every_way() == case.with_lossy_flags("--auto") == "right"
    assert case.with_lossy_flags() == "refused"


def test_a_fused_bias_is_parted_only_if_nothing_is_lost(trial):
    old = filled(blocks("chunk", TIMM))
    assert trial(old, blocks("chunk", TIMM, "qkv"), X).every_way() == "right"
    assert trial(old, blocks("chunk", TIMM, "qv"), X).with_lossy_flags("--auto") == "refused"
    for block in old.blocks.children():
        block.attn.qkv.bias.data[8:16] = 0
    assert trial(old, blocks("chunk", TIMM, "qv"), X).every_way() == "right"
