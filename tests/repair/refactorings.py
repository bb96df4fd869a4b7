"""Seeded refactorings: a trained model, a new one for the same function, and an input."""

import random
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.repair.zoo import STYLES, TOKENS, Chain, Conv1D, Transformer, filled

# Names that say nothing. The two sides share none, or one name could stand for two layers.
OLD_WORDS = "amber birch cedar dune elm fern grove heath iris juniper kelp larch moss"
NEW_WORDS = "adder bison crane dingo eagle finch gecko heron ibis jackal koala lemur mole"
SCHEMES = (
    "list gaps attributes from_zero blocks stem head ends halves parts pairs stages words lists"
)


def chain_names(rng, kinds, size, words):
    """Names for layers that come in blocks of this size, and the order of declaring them."""
    scheme, root = rng.choice(SCHEMES.split()), rng.choice(["net", "layers", "features"])
    count, words, gap = len(kinds) // size, rng.sample(words.split(), 13), rng.randint(1, 2)
    first, last = rng.choice(["stem", "input", "lift"]), rng.choice(["head", "out", "readout"])

    def name(at, kind):
        block, place = divmod(at, size)
        side, inside = divmod(block, (count + 1) // 2)
        starts, ends = block == 0, block == count - 1
        return {
            "list": f"{root}.{at}",
            "gaps": f"{root}.{block * (size + gap) + place}",
            "attributes": f"{kind}{block + 1}",
            "from_zero": f"{kind}{block}",
            "blocks": f"{root}.{block}.{kind}",
            "stem": f"{first}.{kind}" if starts else f"{root}.{block - 1}.{kind}",
            "head": f"{last}.{kind}" if ends else f"{root}.{block}.{kind}",
            "ends": f"{first if starts else last}_{kind}"
            if starts or ends
            else f"{root}.{at - size}",
            "halves": f"{('encoder', 'decoder')[side]}.{inside * size + place}",
            "parts": f"{words[side]}.{inside}.{kind}",
            "pairs": f"{root}.{block // 2}.{kind}{block % 2 + 1}",
            "stages": f"stage{block // 3 + 1}.{block % 3}.{kind}",
            "words": f"{words[block]}_{kind}",
            "lists": f"{kind}s.{block}",
        }[scheme]

    names = [name(at, kind) for at, kind in enumerate(kinds)]
    is_numbered = scheme in ("attributes", "from_zero")
    by_kind = sorted(names, key=lambda one: one[:2])
    return names, by_kind if is_numbered and rng.random() < 0.3 else names


def chain(rng):
    norm = rng.choice([None, None, ("bn", nn.BatchNorm1d), ("ln", nn.LayerNorm)])
    widths = [
        6,
        *(
            rng.choice(own)
            for own in [rng.choice([[6], [6], [6, 9], [4, 6, 9]])] * rng.randint(2, 13)
        ),
    ]
    kinds, bias = (["fc", norm[0]] if norm else ["fc"]), rng.random() < 0.8

    def build(wrap, words):
        names, declared = chain_names(rng, kinds * len(widths[1:]), len(kinds), words)
        layers = []
        for n_in, n_out in pairwise(widths):
            layers += [wrap(nn.Linear(n_in, n_out, bias))] + ([norm[1](n_out)] if norm else [])
        return Chain(dict(zip(names, layers, strict=True)), declared)

    plain = [lambda layer: layer] * 12
    both = [*plain, parametrizations.weight_norm, nn.utils.weight_norm]
    old = filled(
        build(rng.choice([*both, lambda x: prune.random_unstructured(x, "weight", 0.3)]), OLD_WORDS)
    )
    new = build(rng.choice(both), NEW_WORDS)
    # With the same keys there is nothing to notice, as where a list starts at another number.
    return (
        (old, new, torch.randn(5, 6))
        if old.state_dict().keys() != new.state_dict().keys()
        else chain(rng)
    )


def with_other_parts(seed):
    """A chain whose norms and biases were folded, dropped or added, and may be renamed too."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    widths = [6, *rng.choices(rng.choice([[6], [6, 9], [4, 6, 9]]), k=rng.randint(2, 8))]
    norm, count = rng.choice([("bn", nn.BatchNorm1d), ("ln", nn.LayerNorm)]), len(widths) - 1
    before = [(rng.random() < 0.5, rng.random() < 0.7)] * count  # whether it has a bias, and a norm
    changed = [*before]
    for at in rng.sample(range(count), rng.choice([1, 2, count])):
        bias, has_norm = before[at]
        folded = [(True, False)] * has_norm
        changed[at] = rng.choice([(not bias, has_norm), (bias, not has_norm), *folded])

    def build(parts, naming, words):
        names, declared = chain_names(random.Random(naming), ["fc", norm[0]] * count, 2, words)
        layers = []
        for (n_in, n_out), (bias, has_norm) in zip(pairwise(widths), parts, strict=True):
            layers += nn.Linear(n_in, n_out, bias), norm[1](n_out) if has_norm else nn.Identity()
        return Chain(dict(zip(names, layers, strict=True)), declared)

    old, new = rng.sample([before, changed], 2)
    naming = rng.choice([(seed, OLD_WORDS), (seed + 1, NEW_WORDS)])
    return filled(build(old, seed, OLD_WORDS)), build(new, *naming), torch.randn(5, 6)


def transformer(rng):
    common = {
        "depth": rng.choice([1, 2, 3, 11]),
        "shared": rng.choice([1, 2]),
        "bias": rng.random() < 0.6,
        "tied": rng.random() < 0.3,
    }

    def build():
        return Transformer(
            rng.choice(list(STYLES)),
            qkv=rng.random() < 0.4,
            gate_up=rng.random() < 0.3,
            layer=Conv1D if rng.random() < 0.2 else nn.Linear,
            shuffle=rng.shuffle if rng.random() < 0.3 else len,
            **common,
        )

    return filled(build()), build(), TOKENS


def refactoring(seed):
    torch.manual_seed(seed)
    return (transformer if seed % 3 == 0 else chain)(random.Random(seed))
