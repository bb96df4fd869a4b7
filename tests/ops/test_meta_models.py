"""`load_into(..., device=)`, for a model that was built without memory."""

import pytest
import torch
from torch import nn

import ckpttool
from tests.models import Net, trained
from tests.oracle import assert_identical, flip_a_bit_of
from tests.trainers.models import TOKENS, Model, built

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def on_meta(build, **options):
    with torch.device("meta"):
        return build(**options)


def is_untouched(model):
    return all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_model_keeps_its_ties_dtypes_and_frozen_parameters(device, dtype, save):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    state = nn.DataParallel(built()).state_dict()
    del state["module.head.weight"]
    model, wanted = on_meta(Model).to(dtype), built().to(device, dtype)

    ckpttool.load_into(model, save(state), device=device)

    assert_identical(model.state_dict(), wanted.state_dict())
    assert model.head.weight is model.embed.weight
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in wanted.parameters()
    ]
    assert torch.equal(model(TOKENS.to(device)), wanted(TOKENS.to(device)))


def test_no_tensor_shares_memory_that_the_model_does_not_share(save):
    for source in (save(built().state_dict()), state := built().state_dict()):
        ckpttool.load_into(model := on_meta(Model, tied=False), source, device="cpu")
        model.head.weight.data.zero_()
        assert model.embed.weight.any() and state["head.weight"].any()


def test_a_tensor_that_no_file_fills_is_named_and_nothing_changes(save):
    path = save(built().state_dict())

    def with_buffer(model):
        model.blocks[1].register_buffer("inv_freq", torch.ones(2, device="meta"), persistent=False)

    def with_attribute(model):
        model.blocks[1].mask = torch.ones(2, device="meta")

    def with_layer(model):
        model.extra = nn.Linear(2, 2, device="meta")

    for change, options, name in (
        (with_buffer, {}, "blocks.1.inv_freq"),
        (with_attribute, {}, "blocks.1.mask"),
        (with_layer, {"strict": False}, "extra.weight"),
        (len, {"exclude": ["shift"]}, "shift"),
    ):
        model = on_meta(Model)
        change(model if change is not len else ())
        with pytest.raises(ckpttool.CheckpointError, match=name) as caught:
            ckpttool.load_into(model, path, device="cpu", **options)
        assert caught.value.code == "meta-model" and is_untouched(model)


def test_the_hints_lead_to_the_right_model(save):
    path, model = save(built().state_dict()), on_meta(Model)
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(model, path)
    assert caught.value.code == "meta-model" and "to_empty" not in caught.value.hint
    model.blocks[1] = built(3).blocks[1]  # some of it has memory
    model.blocks[1].register_buffer("inv_freq", torch.ones(2), persistent=False)
    ckpttool.load_into(model, path, device="cpu")
    assert torch.equal(model(TOKENS), built()(TOKENS)) and model.blocks[1].inv_freq.all()


def test_damage_and_overflow_leave_the_model_on_meta(save):
    state = built().state_dict()
    flip_a_bit_of(state["blocks.1.down.weight"], damaged := save(state))
    large = save({**state, "gain": torch.full((6,), 1e6)}, "large.pth")
    for path, code in ((damaged, "damaged"), (large, "overflow")):
        with pytest.raises(ckpttool.CheckpointError) as caught:
            ckpttool.load_into(model := on_meta(Model).half(), path, device="cpu")
        assert caught.value.code == code and is_untouched(model)


def test_channels_last_and_an_old_file_without_counters(save):
    net = trained()
    state = {k: v for k, v in net.state_dict().items() if "num_batches" not in k}
    model = on_meta(Net).to(memory_format=torch.channels_last)
    strides = [model.stem.weight.stride()]  # those of a 1x1 kernel are anyone's choice
    ckpttool.load_into(model, save(state), device="cpu")
    assert [model.stem.weight.stride()] == strides == [(27, 1, 9, 3)]
    torch.testing.assert_close({k: model.state_dict()[k] for k in state}, state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build", [lambda: nn.LSTM(3, 4, 2), lambda: nn.utils.weight_norm(nn.Linear(3, 4))]
)
def test_modules_that_keep_their_weights_twice(build, save):
    wanted, x = build(), torch.randn(5, 3)
    ckpttool.load_into(model := on_meta(build), save(wanted.state_dict()), device="cpu")
    assert torch.equal(model(x)[0], wanted(x)[0])


class Renaming(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t()
        super()._load_from_state_dict(state, prefix, *rest)


def test_the_models_own_loading_code_has_its_turn(save):
    state, model = (
        {"kernel": torch.randn(3, 4), "bias": torch.randn(4)},
        Renaming(3, 4, device="meta"),
    )
    ckpttool.load_into(model, save(state), device="cpu")
    assert torch.equal(model.weight, state["kernel"].t()) and torch.equal(model.bias, state["bias"])


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older ones do not shard on the CPU")
def test_a_model_that_was_sharded_on_meta(process_group, save):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(on_meta(Model), mesh=init_device_mesh("cpu", (1,)))
    ckpttool.load_into(model, save(built().state_dict()), device="cpu")
    assert torch.equal(model(TOKENS), built()(TOKENS))


def lazy():
    return nn.Sequential(nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))


def test_lazy_layers_take_the_files_shapes():
    source, model, x = lazy(), on_meta(lazy), torch.randn(3, 2, 5)
    source(x)
    with pytest.raises(ckpttool.CheckpointError) as caught:
        ckpttool.load_into(model, source.state_dict(), device="cpu", exclude=["3.bias"])
    assert caught.value.code == "meta-model" and is_untouched(model)

    ckpttool.load_into(model, source.state_dict(), device="cpu")

    assert torch.equal(model.eval()(x), source.eval()(x))
    assert all(parameter.requires_grad for parameter in model.parameters())
