"""What each picture shows, read back from the figure's own artists."""

import io
import math
import sys
import warnings
from collections import OrderedDict
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import save_file
from torch import nn

import ckpttool
from tests.models import Language, Net, trained

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")


def rows_of(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def bars_of(axes):
    """Each row's name, and the length of its bar."""
    return dict(zip(rows_of(axes), axes.containers[0].datavalues, strict=True))


def line_of(axes, label):
    return next(line for line in axes.lines if line.get_label().startswith(label))


def batches():
    x = torch.randn(90, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [(x, torch.arange(90) % 3)]


def test_parameters_are_counted_by_module_and_a_tie_once(save):
    figure = ckpttool.inspect(save(Language().state_dict())).plot()
    assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")
    assert bars_of(figure.axes[0]) == {"embed": 80, "mix": 20, "out": 0}
    assert "embed" in figure.get_suptitle() and "80%" in figure.get_suptitle()


def test_sets_of_the_same_sizes_share_a_panel(save):
    critic = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    sets = {"model": Net().state_dict(), "ema": Net().state_dict(), "critic": critic.state_dict()}
    both, other = ckpttool.inspect(save(sets)).plot().axes
    assert "model, ema" in both.get_title("left")
    assert bars_of(other) == {"0": 9, "1": 4}


def test_the_layers_that_moved_are_not_hidden_by_statistics_or_a_bias_of_zeros():
    before = Net().state_dict()
    after = {key: value.clone() for key, value in before.items()}
    for key, factor in {"head.weight": 1.5, "head.bias": 1.5, "norm.weight": 1.01}.items():
        after[key] *= factor
    after["norm.bias"] += 1e-3
    after["norm.running_var"] *= 100

    figure = ckpttool.diff(after, before).plot()

    moved = {"stem": 0, "norm": 0.01, "blocks.0.0": 0, "blocks.1.0": 0, "head": 0.5}
    assert bars_of(figure.axes[0]) == pytest.approx(moved, rel=1e-4)
    assert "head" in figure.get_suptitle()


def test_hundreds_of_layers_fit_in_their_own_order():
    before = {key: torch.ones(2) for key in sorted(f"layers.{n}.mlp.weight" for n in range(300))}
    figure = ckpttool.diff({**before, "layers.299.mlp.weight": torch.zeros(2)}, before).plot()
    *others, last = bars_of(figure.axes[0]).values()
    assert 10 < len(others) < 40 and not any(others) and last > 0
    assert "layers.299.mlp" in figure.get_suptitle()


def test_keys_without_a_distance_are_counted():
    state = Net(classes=5).state_dict()
    del state["stem.bias"]
    (axes,) = ckpttool.diff(state, Net()).plot().axes
    counts = [dict(zip(rows_of(axes), bars.datavalues, strict=True)) for bars in axes.containers]
    assert counts == [{"stem": 1, "head": 0}, {"stem": 0, "head": 2}]

    sound = Net().state_dict()
    spoiled = {**sound, "head.bias": torch.full((3,), math.nan)}
    (axes,) = ckpttool.diff(spoiled, sound).plot().axes
    assert bars_of(axes)["head"] == 1 and "NaN" in axes.containers[0].get_label()


def test_the_layer_at_which_models_part_is_marked():
    a, b = trained(), trained()
    a.blocks[1][0].bias.data += 1
    figure = ckpttool.compare(a, b, batches()[0]).plot()
    (axes,) = figure.axes
    marked = [one.get_text() for one in axes.get_yticklabels() if one.get_weight() == "bold"]
    assert marked == ["blocks.1.0"] and "blocks.1.0" in figure.get_suptitle()
    before, _, after, _ = (patch.get_data().values for patch in axes.patches)
    assert max(before) < -6 < min(after)  # as powers of ten


def test_a_run_shows_its_scores_and_each_trouble_at_its_file(run):
    result = ckpttool.history(run)
    figure = result.plot()
    scores, moved = figure.axes
    recorded = [math.nan if epoch == 3 else 1 / epoch for epoch in range(1, 10)]
    assert list(scores.lines[0].get_ydata()) == pytest.approx(recorded, nan_ok=True)
    assert moved.lines[0].get_ydata()[4] == result.to_dict()["files"][4]["moved"]
    starts = [
        one.get_patch_transform().transform(one.get_path().vertices)[0, 0] for one in moved.patches
    ]
    assert starts == [1.5, 3.5, 6.5]
    assert line_of(moved, "last sound").get_xdata()[0] == 6
    assert all(f"epoch{epoch}.pth" in figure.get_suptitle() for epoch in (3, 5, 8))


def test_best_shows_each_score_and_the_files_of_a_mean(tmp_path):
    folders = [tmp_path / f"checkpoint-{step}" for step in (5, 50, 500)]
    for seed, folder in enumerate(folders):
        folder.mkdir()
        save_file(trained(seed).state_dict(), folder / "model.safetensors")
    result = ckpttool.best(tmp_path, Net(), batches(), metric="loss", device="cpu")

    scores, means = result.plot().axes

    alone = sorted((one.name, one.score) for one in result.candidates if not one.members[1:])
    assert list(line_of(scores, "each file").get_ydata()) == [score for _, score in alone]
    assert set(line_of(scores, "winner").get_ydata()) == {result.winner.score}
    assert list(line_of(scores, "last epoch").get_xdata()) == [2]
    best_mean = next(one for one in result.candidates if one.members[1:])
    places = [at for at, one in enumerate(folders) if str(one) in best_mean.members]
    boxes = [path.get_extents() for path in means.collections[0].get_paths()]
    assert [round(box.intervalx.mean()) for box in boxes] == places


def test_an_answer_with_nothing_to_chart_is_a_heading(net, save):
    path, spoiled = save(net.state_dict()), trained()
    spoiled.head.bias.data[0] = math.nan
    results = [
        ckpttool.inspect(save({"epoch": 3}, "empty.pth")),
        ckpttool.diff(path, path),
        ckpttool.diff(path, Net()),
        ckpttool.history(path),
        ckpttool.compare(net, trained(), batches()[0]),
        ckpttool.compare(spoiled, net, batches()[0]),
    ]
    figures = [result.plot() for result in results]
    assert not any(figure.axes for figure in figures)
    assert len({figure.get_suptitle() for figure in figures}) == len(results)


NAME, SPELT = "_$x^$<b>\x1b\u5c42", r"_$x^$<b>\x1b\u5c42"


def awkward_results(folder):
    def model(seed):
        torch.manual_seed(seed)
        layers = {NAME: nn.Linear(192, 3), "W" * 500: nn.Linear(3, 3)}
        return nn.Sequential(OrderedDict(flat=nn.Flatten(), **layers))

    paths = [folder / f"{seed}$x^$.pth" for seed in range(2)]
    for seed, path in enumerate(paths):
        sets = {NAME: model(seed).state_dict(), "ema": model(seed + 2).state_dict()}
        torch.save({**sets, "metrics": {f"{NAME}_loss": 0.5}}, path)
    yield ckpttool.inspect(paths[0])
    yield ckpttool.diff(*paths, select="ema", select_b="ema")
    yield ckpttool.compare(model(0), model(1), batches()[0])
    yield ckpttool.history(paths, select="ema")
    yield ckpttool.best(paths, model(0), batches(), device="cpu")


def test_names_stay_text_under_any_settings_and_those_are_left_alone(tmp_path, monkeypatch):
    results = list(awkward_results(tmp_path))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # so that importing it fails
    own = {"text.usetex": True, "svg.fonttype": "none", "axes.formatter.use_mathtext": True}
    with matplotlib.rc_context(own), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # as for a glyph, or a collapsed layout
        settings = dict(dict.items(matplotlib.rcParams))
        for result in results:
            result.plot().savefig(data := io.BytesIO(), format="svg")
            texts = ElementTree.fromstring(data.getvalue()).iterfind(".//{*}text")
            assert any(SPELT in one.text for one in texts), result
        assert dict(dict.items(matplotlib.rcParams)) == settings
