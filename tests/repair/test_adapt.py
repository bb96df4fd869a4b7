"""`adapt` changes the function on purpose, in the way that the field does, and says so."""

import pytest
import torch
from torch import nn

import ckpttool
from tests.models import Holder, Language
from tests.oracle import assert_identical, snapshot, stock_load
from tests.repair.zoo import Patches, Transformer, filled, linears

pytestmark = pytest.mark.filterwarnings("ignore")


def adapted(new, old):
    """The codes of the notes. Without `adapt` it must be refused."""
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(new, old.state_dict(), auto=True)
    result = ckpttool.load_into(new, old.state_dict(), adapt=True)
    assert result.ok
    return {note.code: note.message for note in result.notes}


def resized(image, size):
    return nn.functional.interpolate(image, size, mode="bicubic", antialias=True)


@pytest.mark.parametrize(
    ("before", "after", "tokens"), [(6, 4, 1), (14, 24, 1), (37, 16, 5), (4, 7, 0)]
)
def test_position_embeddings_are_resampled_as_torch_does(before, after, tokens):
    old, new = filled(Patches(before, tokens=tokens)), Patches(after, tokens=tokens)
    assert "pos_embed" in adapted(new, old)["adapted"]
    prefix, grid = old.pos_embed.split([tokens, before**2], 1)
    grid = resized(grid.mT.unflatten(2, (before, before)), after).flatten(2).mT
    torch.testing.assert_close(new.pos_embed, torch.cat([prefix, grid], 1), atol=1e-5, rtol=0)


def test_position_embeddings_kept_as_an_image():
    old, new = (Holder(pos_embed=nn.Parameter(torch.randn(1, *hw, 8))) for hw in [(6, 4), (3, 9)])
    adapted(new, old)
    wanted = resized(old.pos_embed.permute(0, 3, 1, 2), (3, 9)).permute(0, 2, 3, 1)
    torch.testing.assert_close(new.pos_embed, wanted)


def test_a_vocabulary_that_is_renamed_too():
    old = filled(Holder(emb=nn.Embedding(30, 4), mix=nn.Linear(4, 4), out=nn.Linear(4, 30)))
    new = Holder(embedding=nn.Embedding(34, 4), mix=nn.Linear(4, 4), decoder=nn.Linear(4, 34))
    adapted(new, old)
    assert torch.equal(new.embedding.weight[:30], old.emb.weight)
    assert torch.equal(new.decoder.bias[:30], old.out.bias)


def test_a_texts_positions_are_no_grid():
    old, new = (Holder(wpe=nn.Embedding(n, 4), fc=nn.Linear(4, 4)) for n in (16, 64))
    with pytest.raises(ckpttool.MismatchError):
        ckpttool.load_into(new, old.state_dict(), adapt=True)
    adapted(old, new)
    assert torch.equal(old.wpe.weight, new.wpe.weight[:16])


@pytest.mark.parametrize("channels", [1, 6])
def test_a_first_convolution_sees_a_repeated_image_as_before(channels):
    old, new, grey = filled(Patches()), Patches(channels=channels), torch.randn(2, 1, 12, 12)
    assert "patch_embed" in adapted(new, old)["adapted"]
    torch.testing.assert_close(
        new(grey.expand(-1, channels, -1, -1)), old(grey.expand(-1, 3, -1, -1))
    )


@pytest.mark.parametrize(
    ("layer", "before", "after"),
    [(nn.Conv1d, 80, 128), (nn.Conv1d, 80, 1), (nn.Conv1d, 1, 40), (nn.Conv2d, 13, 3)],
)
def test_mel_bins_and_bands_are_no_colours(layer, before, after):
    old, new = (nn.Sequential(layer(count, 8, 3), layer(8, 8, 3)) for count in (before, after))
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(new, old.state_dict(), adapt=True)
    assert [cause.code for cause in caught.value.diff.causes] == ["input-channels"]


def test_only_what_was_not_asked_for_is_unproven():
    old = filled(Patches())
    assert "unproven" not in adapted(Patches(grid=4, classes=2), old)
    renamed = {key.replace("mix", "blend"): value for key, value in old.state_dict().items()}
    result = ckpttool.load_into(Patches(grid=4), renamed, adapt=True)
    assert "unproven" in [note.code for note in result.notes]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("words", [17, 23])
def test_a_vocabulary_is_cut_or_grows_by_its_mean(words, tied):
    old, new = filled(Language(tied=tied)), Language(words, tied)
    adapted(new, old)
    for name in ("embed", "out"):
        rows = old.get_submodule(name).weight
        wanted = torch.cat([rows, rows.mean(0).expand(3, -1)])[:words]
        torch.testing.assert_close(new.get_submodule(name).weight, wanted)


@pytest.mark.parametrize(
    "head",
    [
        lambda: nn.Linear(8, 9),
        lambda: nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 2)),
    ],
)
def test_a_new_head_keeps_its_initial_weights(head):
    old, new = filled(Patches()), Patches()
    new.head = head()
    initial = snapshot(new.head)
    assert "head" in adapted(new, old)["left-as-built"]
    assert_identical(new.head.state_dict(), initial)
    assert torch.equal(new.mix.weight, old.mix.weight)


def with_a_head(hidden, classes, trunk=True):
    head = nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, classes))
    return Holder(body=nn.Linear(6, 6) if trunk else nn.Identity(), classifier=head)


def convolutions(groups):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=groups))


def test_a_head_of_several_layers_with_other_outputs():
    assert "classifier" in adapted(with_a_head(9, 4), with_a_head(7, 3))["left-as-built"]


def test_a_head_on_one_side_only():
    headless = Patches()
    headless.head = nn.Identity()
    assert "head" in adapted(headless, filled(Patches()))["adapted"]
    assert "head" in adapted(Patches(), headless)["left-as-built"]


def test_all_at_once_after_a_rename_and_as_a_recipe(save, run_cli, tmp_path):
    state = {key.replace("mix", "blend"): v for key, v in filled(Patches()).state_dict().items()}
    new = Patches(grid=4, classes=2)
    command = "fix", save(state), "--like", save(new.state_dict(), "like.pth")
    causes = run_cli(*command, "--json", expect=1).json["result"]["diff"]["causes"]
    assert {c["code"]: c["lossy"] for c in causes} == {
        "renamed": False, "grid-resized": True, "head-replaced": True,
    }  # fmt: skip

    run_cli(*command, "--adapt", "--save-recipe", "r.toml")

    written = stock_load(tmp_path / "a.fixed.pth")
    assert new.load_state_dict(written, strict=False) == (["head.weight", "head.bias"], [])
    assert_identical(ckpttool.load("a.pth", recipe="r.toml"), written)
    assert ckpttool.load_into(new, "a.pth", recipe="r.toml").ok


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Patches, lambda: Patches(width=12, classes=2, grid=4)),
        (lambda: with_a_head(7, 3), lambda: with_a_head(9, 3)),
        (lambda: with_a_head(7, 3, trunk=False), lambda: with_a_head(9, 4, trunk=False)),
        (lambda: linears("a", "head.fc"), lambda: linears("a", "head.pre", "head.fc")),
        (lambda: convolutions(groups=1), lambda: convolutions(groups=8)),
        (Transformer, lambda: Transformer(depth=3)),
        (lambda: Transformer(depth=3), Transformer),
        (lambda: linears("fc1", "fc2"), lambda: linears("fc1", "fc2", "fc3")),
        (lambda: linears("fc1", "fc2", "fc3"), lambda: linears("fc1", "fc2")),
    ],
)
def test_another_width_or_depth_is_never_hidden(old, new):
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(new(), old().state_dict(), adapt=True)
    assert not {"adapted", "left-as-built"} & {note.code for note in caught.value.diff.notes}


def test_adapt_needs_a_target(net, save, refusal):
    assert refusal("fix", save(net.state_dict()), "--adapt") == "usage"
