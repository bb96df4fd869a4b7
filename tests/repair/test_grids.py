"""`adapt` resamples positions only for grids and windows that it knows, or is told."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpttool
from tests.models import Holder
from tests.oracle import assert_identical, snapshot, stock_load
from tests.repair.zoo import Patches, filled

pytestmark = pytest.mark.filterwarnings("error::ckpttool.CheckpointWarning")

TABLE = "relative_position_bias_table"


def vit(count, patches=None, **stated):
    """A model with a class token and `count` patches, whose first layer may state more."""
    model = filled(Patches())
    model.pos_embed = nn.Parameter(torch.randn(1, 1 + count, 8))
    model.patch_embed = patches() if patches else model.patch_embed
    vars(model.patch_embed).update(stated)
    return model


def resized(rows, grid, size, antialias=True):
    image = rows.T.reshape(1, -1, *grid)
    image = nn.functional.interpolate(image, size, mode="bicubic", antialias=antialias)
    return image.flatten(2)[0].T


def assert_resampled(new, old, grid, size):
    rows = old.pos_embed[0]
    torch.testing.assert_close(
        new.pos_embed[0], torch.cat([rows[:1], resized(rows[1:], grid, size)])
    )


def refused(new, source, **options):
    """The codes of the causes. The model must stay as it was."""
    before = snapshot(new)
    with pytest.raises(ckpttool.MismatchError) as caught:
        ckpttool.load_into(new, source, adapt=True, **options)
    assert_identical(new.state_dict(), before)
    return [cause.code for cause in caught.value.diff.causes]


@pytest.mark.parametrize(
    ("patches", "stated"),
    [
        (lambda: nn.Conv2d(1, 8, 2, 2), {}),
        (lambda: nn.Conv2d(3, 8, (4, 1), (4, 1)), {}),
        (lambda: nn.Conv3d(3, 8, 2, 2), {}),
        (lambda: nn.Linear(12, 8), {}),
        (None, {"grid_size": (4, 16)}),
        (None, {"image_size": [8, 32], "patch_size": 2}),
        (None, {"img_size": (8, 32)}),
        (None, {"img_size": 8, "patch_size": 2}),  # so the positions are for four frames
    ],
)
def test_square_counts_do_not_make_square_grids(patches, stated):
    old, new = vit(16, patches), vit(64, patches, **stated)
    assert refused(new, old.state_dict()) == ["grid-resized"]
    ckpttool.load_into(new, old.state_dict(), adapt=True, grid=((2, 8), (4, 16)))
    assert_resampled(new, old, (2, 8), (4, 16))


def test_a_grey_model_must_say_that_it_is_square():
    def grey():
        return nn.Conv2d(1, 8, 2, 2)

    old, new = vit(16), vit(36, grey, grid_size=(6, 6))
    assert refused(vit(36, grey), old.state_dict()) == ["grid-resized"]
    ckpttool.load_into(new, old.state_dict(), adapt=True)
    assert_resampled(new, old, (4, 4), (6, 6))


def test_no_tokens_are_invented_to_make_squares():
    assert refused(vit(4 * 10), vit(2 * 10).state_dict()) == ["grid-resized"]  # 5 + 36, 5 + 16


def test_nor_to_suit_a_mistaken_grid():
    assert refused(vit(32), vit(16).state_dict(), grid="2x7:2x15") == ["grid-resized"]


def test_tokens_that_may_follow_the_grid_are_not_taken_for_its_start():
    old, new = vit(16 + 3), vit(36 + 3)
    old.detection_tokens = new.detection_tokens = nn.Parameter(torch.ones(1, 3, 8))
    assert refused(new, old.state_dict(), grid="4x4:6x6") == ["grid-resized"]


def test_the_files_config_may_say_that_it_is_not_square(tmp_path):
    save_file(vit(16).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"image_size": [4, 16]}))
    assert refused(vit(36), tmp_path) == ["grid-resized"]


@pytest.mark.parametrize("grid", ["4x4:5x5", "4x4:6x6", "2x7:4x9"])
def test_a_grid_against_the_counts_or_the_model_is_refused(grid):
    new = vit(36, grid_size=(4, 9))
    assert refused(new, vit(16).state_dict(), grid=grid) == ["grid-resized"]


def oblong():
    return vit(32, grid_size=(2, 16))


def test_the_hint_has_the_models_grid_and_the_recipe_keeps_both(save, run_cli, tmp_path):
    old, new = vit(16), oblong()
    command = "fix", save(old.state_dict()), "--model", f"{__name__}:oblong", "--adapt"
    grid = re.search(r"--grid (\S+)", run_cli(*command, expect=1).said)[1].replace("HxW", "2x8")

    run_cli(*command, "--grid", grid, "--save-recipe", "r.toml")

    new.load_state_dict(written := stock_load(tmp_path / "a.fixed.pth"))
    assert_resampled(new, old, (2, 8), (2, 16))
    assert_identical(ckpttool.load("a.pth", recipe="r.toml"), written)


def test_grids_of_one_count_are_resampled_though_the_shapes_fit():
    old, new = vit(16), vit(16)
    ckpttool.load_into(new, old.state_dict(), adapt=True, grid="2x8:4x4")
    assert_resampled(new, old, (2, 8), (4, 4))


def test_a_grid_that_nothing_has_is_an_error():
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(vit(36), vit(36).state_dict(), adapt=True, grid="2x8:4x4")
    assert caught.value.code == "bad-rule"


def test_a_given_grid_finds_positions_of_any_name():
    old, new = (Holder(pe=nn.Parameter(torch.randn(1, count, 4))) for count in (6, 15))
    ckpttool.load_into(new, old.state_dict(), adapt=True, grid="2x3:3x5")
    torch.testing.assert_close(new.pe[0], resized(old.pe[0], (2, 3), (3, 5)))


def test_a_volume_is_resampled_along_each_axis():
    old, new = (vit(count, lambda: nn.Conv3d(3, 8, 2, 2)) for count in (24, 90))
    ckpttool.load_into(new, old.state_dict(), adapt=True, grid="2x3x4:3x5x6")
    frames = [resized(frame, (3, 4), (5, 6)) for frame in old.pos_embed[0, 1:].chunk(2)]
    wanted = resized(torch.stack(frames).flatten(1), (1, 2), (1, 3)).reshape(90, 8)
    torch.testing.assert_close(new.pos_embed[0, 1:], wanted)


def test_an_image_of_positions_may_change_along_one_axis():
    old, new = vit(1), vit(1)
    old.pos_embed, new.pos_embed = (nn.Parameter(torch.randn(1, 8, 3, time)) for time in (9, 5))
    ckpttool.load_into(new, old.state_dict(), adapt=True)
    wanted = resized(old.pos_embed[0].flatten(1).T, (3, 9), (3, 5))
    torch.testing.assert_close(new.pos_embed[0].flatten(1).T, wanted)


def test_the_text_beside_a_picture_has_no_grid():
    def clip(count):
        positions = nn.Parameter(torch.randn(count, 8))
        return Holder(visual=vit(4), token_embedding=nn.Embedding(9, 8), pos_embedding=positions)

    old, new = clip(37), clip(17)
    ckpttool.load_into(new, old.state_dict(), adapt=True)
    assert torch.equal(new.pos_embedding, old.pos_embedding[:17])


def attention(window, last=0, states=True):
    rows = (2 * window[0] - 1) * (2 * window[1] - 1) + last
    model = Holder(**{TABLE: nn.Parameter(torch.randn(rows, 2))}, qkv=nn.Linear(4, 12))
    model.register_buffer("relative_position_index", torch.randperm((window[0] * window[1]) ** 2))
    model.window_size = window if states else None
    return model


@pytest.mark.parametrize("last", [0, 3])
@pytest.mark.parametrize(
    ("before", "after", "states", "grid"),
    [
        ((4, 4), (6, 6), False, None),
        ((7, 7), (3, 3), True, None),
        ((4, 4), (3, 6), True, None),
        ((2, 8), (4, 4), True, "2x8:4x4"),
        ((2, 8), (8, 2), False, "2x8:8x2"),
    ],
)
def test_a_table_of_relative_positions_follows_its_window(before, after, states, grid, last):
    old, new = attention(before, last), attention(after, last, states)
    index, table = new.relative_position_index.clone(), getattr(old, TABLE)

    ckpttool.load_into(new, old.state_dict(), adapt=True, grid=grid)

    offsets = [[2 * size - 1 for size in window] for window in (before, after)]
    rows, rest = table.split([len(table) - last, last])
    wanted = torch.cat([resized(rows, *offsets, antialias=False), rest])
    torch.testing.assert_close(getattr(new, TABLE), wanted)
    assert torch.equal(new.relative_position_index, index)


@pytest.mark.parametrize(("before", "after"), [((2, 8), (4, 4)), ((5, 13), (6, 13))])
def test_a_window_is_not_invented(before, after):
    assert refused(attention(after), attention(before).state_dict()) == ["window-resized"]


def test_a_saved_recipe_resamples_a_table_too(save, run_cli, tmp_path):
    old, new = attention((4, 4), 3), attention((6, 6), 3)
    like = save(new.state_dict(), "like.pth")
    run_cli("fix", save(old.state_dict()), "--like", like, "--adapt", "--save-recipe", "r.toml")
    assert_identical(ckpttool.load("a.pth", recipe="r.toml"), stock_load(tmp_path / "a.fixed.pth"))


@pytest.mark.parametrize("name", ["relative_attention_bias", "distance_embedding"])
def test_other_relative_positions_are_no_vocabulary(name):
    old, new = (Holder(**{name: nn.Embedding(rows, 4)}, fc=nn.Linear(4, 4)) for rows in (31, 15))
    assert refused(new, old.state_dict()) == ["window-resized"]


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "beit_base_patch16_224"])
def test_timms_tables_are_resampled_as_its_own_function_does(name):
    timm = pytest.importorskip("timm")
    small = {"embed_dim": 12, **({"depth": 1} if "beit" in name else {"num_heads": (1,) * 4})}
    old, new = (timm.create_model(name, img_size=size, **small) for size in (224, 128))

    ckpttool.load_into(new, filled(old).state_dict(), adapt=True)

    tables = {path: one for path, one in new.named_modules() if TABLE in one._parameters}
    assert tables
    for path, module in tables.items():
        table, stored = getattr(module, TABLE), getattr(old.get_submodule(path), TABLE)
        resize = timm.layers.resize_rel_pos_bias_table_simple
        torch.testing.assert_close(table, resize(stored, module.window_size, table.shape))
