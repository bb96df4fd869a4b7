"""Torch models as someone would write them beside Keras' or Flax's, and how a result is judged."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import ckpttool


class Net(nn.Module):
    """Layers in the order in which they are given, and a function for `forward`."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def gives(model, x, want):
    with torch.no_grad():
        return torch.allclose(model.eval()(x), want, rtol=1e-4, atol=1e-4 * want.abs().max().item())


def assert_right(build, path, x, want, *, is_exact=True):
    """`auto` gives the outputs, and so do the recipes that `fix` and `diff` save.

    If only bytes moved, so that it `is_exact`, then `diff` proves the result by its values.
    """
    folder = Path(path).parent
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpttool.CheckpointWarning)
        ckpttool.load_into(model := build(), path, auto=True)
        assert gives(model, x, want)
        recipes = folder / "fix.toml", folder / "diff.toml"
        options = {"model": build(), "auto": True, "save_recipe": recipes[0], "force": True}
        ckpttool.fix(path, folder / "fixed.pth", **options)
        (model := build()).load_state_dict(torch.load(folder / "fixed.pth"))
        assert gives(model, x, want)
        recipes[1].unlink(missing_ok=True)
        ckpttool.diff(path, build(), save_recipe=recipes[1])
        for recipe in recipes:
            (model := build()).load_state_dict(ckpttool.load(path, recipe=recipe))
            assert gives(model, x, want)
            ckpttool.load_into(model := build(), path, recipe=recipe, auto=True)
            assert gives(model, x, want)
        twin = ckpttool.load(folder / "fixed.pth")
        causes = [one for one in ckpttool.diff(path, twin).causes if one.certainty == "proven"]
        proven = ckpttool.load(path, recipe=[step for cause in causes for step in cause.steps])
        assert not is_exact or ckpttool.diff(proven, twin).ok


def refused(build, path, **options):
    """The causes for which `auto` does not load the file."""
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(build(), path, auto=True, **options)
    return caught.value.diff.causes


def assert_a_guess(build, path, x, want, *, is_first_right):
    """`auto` refuses. The recipe's first reading is right; or else it is with all the others."""
    assert {cause.certainty for cause in refused(build, path) if cause.remedy} == {"guess"}
    recipe = Path(path).parent / "guess.toml"
    recipe.unlink(missing_ok=True)
    ckpttool.diff(path, build(), save_recipe=recipe)
    refused(build, path, recipe=recipe)
    lines = recipe.read_text().splitlines()
    for takes_all in (False, True):
        chosen, is_taken = [], True
        for line in lines:
            is_taken = line.startswith("  # guess") or (is_taken and not line.startswith("  # if"))
            is_step = line.startswith(("  # {", "  #   ", "  # ]"))
            chosen.append(
                line.replace("# ", "", 1) if is_step and (is_taken or takes_all) else line
            )
        recipe.write_text("\n".join(chosen))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ckpttool.CheckpointWarning)
            ckpttool.load_into(model := build(), path, recipe=recipe)
        assert gives(model, x, want) == (takes_all != is_first_right)
