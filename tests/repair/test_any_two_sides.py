"""However odd two state dicts are, the advice is whole, and its steps and its recipe apply."""

import os
import random
from collections import Counter
from functools import partial

import pytest
import torch

import ckpttool
from tests.oracle import assert_identical, stock_load

pytestmark = pytest.mark.filterwarnings("ignore")

MODULES = (
    "0 1 2 10 h net attn q k v qkv to_kv wq query_key_value gate up gate_up w1 w3 experts fc fc1 "
    "fc2 head stem embed norm ema module up1 pooler lin in_proj a{b} re:x"
)
LEAVES = [
    *[["weight"], ["weight", "bias"]] * 8,
    ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"],
    ["weight_g", "weight_v"],
    ["weight_orig", "weight_mask"],
    ["weight_orig", "weight_u", "weight_v"],
    ["parametrizations.weight.original0", "parametrizations.weight.original1"],
    ["gamma", "beta"],
    *([name] for name in ("pos_embed", "mask", "inv_freq", "total_ops", "in_proj_weight", "w")),
]
SHAPES = [
    *[(4, 4), (4, 4), (12, 4), (8, 4), (4, 12)] * 2,
    *[(4,), (), (3, 0), (4, 1), (1, 5, 4), (1, 10, 4), (2, 4, 4), (4, 3, 2, 2), (4, 1, 2, 2)],
]


load = partial(ckpttool.load, allow=["one-rank"])  # a random weight may be flat or empty


def layer(rng):
    shape, found = rng.choice(SHAPES), {}
    for leaf in rng.choice(LEAVES):
        is_length = leaf.endswith(("_g", "original0"))
        is_whole = leaf in ("weight", "w", "weight_v") or not leaf.endswith(
            ("bias", "_u", "n", "r")
        )
        own = (*shape[:1], *[1] * len(shape[1:])) if is_length else shape if is_whole else shape[:1]
        value = torch.randn(own if rng.random() < 0.97 else rng.choice(SHAPES))
        found[leaf] = rng.choice([value] * 30 + [value.long(), value.half(), value * 0, [1, 2]])
    return found


def two_sides(seed):
    rng, names = random.Random(seed), MODULES.split()
    torch.manual_seed(seed)

    def family():
        above = rng.choice(["", "h.0.", "h.1.", "net.", f"{rng.choice(names)}."])
        usual = [["q", "k", "v"], ["gate", "up"], ["0", "1"], ["experts.0", "experts.1"], ["qkv"]]
        own, state = rng.choice([*usual, *([name] for name in rng.sample(names, 6))]), rng.random()
        return {above + name: layer(random.Random(state)) for name in own}

    a = {path: one for _ in range(rng.randint(1, 6)) for path, one in family().items()}
    b = dict(a)
    for _ in range(rng.randint(1, 4)):
        path, change = rng.choice(list(b)), rng.randrange(7)
        if change < 2:
            old, new = rng.choice(path.split(".")), rng.choice(names)
            b = {".".join(new if s == old else s for s in k.split(".")): v for k, v in b.items()}
        elif change == 2:
            b[path] = {k: v.mT if getattr(v, "ndim", 0) > 1 else v for k, v in b[path].items()}
        elif change == 3:
            b[path] = layer(rng)
        else:
            b |= family()
            b = {k: v for k, v in b.items() if k == list(b)[-1] or rng.random() < 0.7}
    sides = [{f"{p}.{k}": v for p, one in side.items() for k, v in one.items()} for side in (a, b)]
    return [{**side, "anchor.weight": torch.ones(3)} for side in rng.sample(sides, 2)]


@pytest.mark.parametrize("batch", range(int(os.environ.get("REFACTORING_BATCHES", "2"))))
def test_the_advice_holds_together(save, run_cli, tmp_path, batch):
    mended = Counter()
    for seed in range(100 * batch, 100 * batch + 100):
        print("seed", seed)
        a, b = two_sides(seed)
        save(a), save(b, "b.pth")
        for target in (["b.pth"], ["--like", "b.pth"]):
            (tmp_path / "r.toml").unlink(missing_ok=True)
            command = "diff", "a.pth", *target, "--save-recipe", "r.toml", "--json"
            said = run_cli(*command, expect=None).json
            assert said["error"] is None, (seed, said["error"])
            changes, causes = said["result"]["changes"], said["result"]["causes"]
            claimed = {key for cause in causes for key in cause["keys"]}
            assert {change["key"] for change in changes} <= claimed, seed
            steps = [s for cause in causes if not cause["lossy"] for s in cause["steps"]]
            if "several-copies" not in [cause["code"] for cause in causes]:
                ours, saved = (load("a.pth", recipe=one) for one in (steps, "r.toml"))
                # The recipe also has what a target settles, such as trailing 1s.
                assert "--like" in target or ckpttool.diff(ours, saved).ok, seed
        # Advice that has a remedy for every cause promises a fit, by each way of taking it.
        causes = [cause for cause in causes if cause["code"] != "dtype"]
        if causes and all(cause["flags"] for cause in causes):
            flags = [word for cause in causes for word in cause["flags"]]
            run_cli("diff", "a.pth", *target, *flags)
            mended["by flags"] += 1
        is_promised = all(cause["steps"] and not cause["lossy"] for cause in causes)
        command = "fix", "a.pth", *target, "--adapt", "--save-recipe", "r.toml", "--force", "--json"
        if run_cli(*command, expect=0 if is_promised else None).json["ok"]:
            written = stock_load(tmp_path / "a.fixed.pth")
            assert_identical(load("a.pth", recipe="r.toml"), written)
            mended["by fix"] += bool(causes)
    assert mended["by flags"] >= 10 and mended["by fix"] >= 5
