"""GGUF files: reading them, dequantizing them, and loading them into transformers' models."""

import io
import random
import re
import struct
import subprocess
import sys
import zipfile

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckpttool
from tests.foreign.gguf_files import (
    TYPES,
    as_converted,
    built,
    logits,
    noise,
    write,
    write_model,
    write_sample,
)
from tests.oracle import assert_identical
from tests.remote.server import Server
from tests.safety.mutation import convert_folder, exercise, mutated

pytestmark = pytest.mark.filterwarnings("ignore::ckpttool.CheckpointWarning")

PLAIN = {f"t{code}": noise(2, 3, 5, dtype=code) for code in ("f2", "f4", "f8", "i1", "i2", "i8")}


def as_torch(arrays):
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def code_of(call, *arguments, **options):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        call(*arguments, **options)
    return caught.value.code


def assert_same_outputs(model, source):
    torch.testing.assert_close(logits(model), logits(source), rtol=1e-4, atol=1e-4)


@pytest.fixture
def llama():
    return built("llama", attention_bias=True)


@pytest.fixture
def blank():
    return built("llama", seed=2, attention_bias=True)


@pytest.fixture
def path(tmp_path, llama):
    return write_model(tmp_path / "llama.gguf", llama, "llama")


# Reading


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_tensors_come_as_they_are_stored(tmp_path, order):
    settings = {"token_list": ["x" * 700] * 2000, "token_types": [1] * 2000, "custom_alignment": 64}
    path = write(tmp_path / "a.gguf", PLAIN, settings=settings, endianess=order)
    assert_identical(ckpttool.load(path), as_torch(PLAIN))


def test_bfloat16_is_read_unless_its_byte_order_is_in_doubt(tmp_path):
    tensors = {"w": (gguf.quantize(noise(3, 8), TYPES.BF16), TYPES.BF16)}
    want = {"w": torch.from_numpy(noise(3, 8)).bfloat16()}
    assert_identical(ckpttool.load(write(tmp_path / "a.gguf", tensors)), want)
    path = write(tmp_path / "b.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    assert code_of(ckpttool.load, path) == "unsupported-format"


def test_it_needs_no_path(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data = write(tmp_path / "a.gguf", PLAIN).read_bytes()
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.gguf", data)
    with Server(tmp_path) as server:
        for source in (io.BytesIO(data), tmp_path / "a.zip", f"{server.url}/a.gguf"):
            assert_identical(ckpttool.load(source), as_torch(PLAIN))


def test_outputs_are_never_gguf(tmp_path, run_cli, refusal):
    write(tmp_path / "a.gguf", PLAIN)
    run_cli("fix", "a.gguf")
    assert_identical(torch.load(tmp_path / "a.fixed.pth", weights_only=True), as_torch(PLAIN))
    assert refusal("fix", "a.gguf", "-o", "b.gguf") == "unsupported-format"
    assert refusal("fix", "a.gguf", "-o", "b.pth", "--keep-container") == "usage"


def test_a_split_file_is_read_whole_or_refused(tmp_path, run_cli):
    write(tmp_path / "a.gguf", PLAIN, split_max_tensors=3, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    assert_identical(ckpttool.load(third), as_torch(PLAIN))
    run_cli("fix", first)
    assert_identical(ckpttool.load(tmp_path / "a.fixed.pth"), as_torch(PLAIN))
    third.write_bytes(second.read_bytes())
    assert code_of(ckpttool.load, first) == "wrong-shard"
    renamed = second.rename(tmp_path / "b.gguf")
    assert code_of(ckpttool.load, first) == "missing-shard"
    assert code_of(ckpttool.load, renamed) == "one-shard"


def test_a_file_is_whole_and_no_more(tmp_path):
    data = write_sample(tmp_path / "a.gguf").read_bytes()
    cuts = {code_of(ckpttool.inspect, io.BytesIO(data[:size])) for size in range(4, len(data), 7)}
    assert cuts == {"truncated"}
    assert code_of(ckpttool.load, io.BytesIO(data * 2), dequantize=True) == "several-saves"


@pytest.mark.parametrize(
    ("after", "skip", "value", "code"),
    [
        (b"GGUF", 0, struct.pack("<I", 4), "unsupported-format"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 40), "limit"),  # tensors
        (b"GGUF", 12, struct.pack("<Q", 1 << 40), "limit"),  # settings
        (b"GGUF", 20, struct.pack("<Q", 1 << 63), "limit"),  # a key's length
        (b"ggml.tokens", 8, struct.pack("<Q", 1 << 50), "limit"),
        (b"ggml.scores", 8, struct.pack("<Q", 1 << 50), "limit"),
        (b"ggml.scores", 4, struct.pack("<I", 99), "damaged"),
        (b"attn_norm.weight", 4, struct.pack("<Q", 1 << 50), "truncated"),
        (b"attn_norm.weight", 12, struct.pack("<I", 999), "unsupported-format"),
        (b"attn_norm.weight", 16, struct.pack("<Q", 0), "damaged"),  # on another tensor
        (b"attn_norm.weight", 16, struct.pack("<Q", (1 << 64) - 32), "damaged"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 1 << 32, 1 << 32), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_header_is_refused(tmp_path, after, skip, value, code):
    data = bytearray(write_sample(tmp_path / "a.gguf").read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(value)] = value
    assert code_of(ckpttool.inspect, io.BytesIO(data)) == code


def test_mutated_files_end_in_a_result_or_an_error(tmp_path, save):
    data, rng = write_sample(tmp_path / "a.gguf").read_bytes(), random.Random(0)
    reference = save({"model.layers.0.self_attn.q_proj.weight": torch.ones(4, 32)})
    for _ in range(60):
        (tmp_path / "b.gguf").write_bytes(mutated(data, rng))
        exercise(tmp_path / "b.gguf", tmp_path, reference)
        convert_folder(tmp_path / "b.gguf", tmp_path, dequantize=True)


def test_a_copy_beside_torchs_weights_is_passed_over_without_the_library(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.write(folder / "model.safetensors", "model.safetensors")
        archive.write(write(folder / "model.gguf", PLAIN), "model.gguf")
    (run := tmp_path / "run").mkdir()
    for step in (1, 2):
        torch.save({"w": torch.ones(2)}, run / f"step{step}.pth")
    write(run / "step2.gguf", PLAIN)
    code = (
        "import sys, ckpttool\n"
        "ckpttool.history(sys.argv[1])\n"
        "for name in sys.argv[2:]: assert ckpttool.fix(name, name + '.pth').keys == 1\n"
        "assert 'gguf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, run, folder, tmp_path / "model.zip"], check=True)


def test_without_the_library(tmp_path, monkeypatch):
    path = write(tmp_path / "a.gguf", PLAIN)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert code_of(ckpttool.inspect, path) == "missing-extra"


# Quantized tensors


def random_blocks(kind, rows):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (3 * rows + 40, size), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    return blocks[is_finite][: 2 * rows].reshape(rows, -1)


def test_dequantizing_gives_the_librarys_values(tmp_path, run_cli, refusal):
    names = ["Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ2_XS", "TQ1_0"]
    rows = {name: 700 if name == "Q4_K" else 3 for name in names}  # that one takes several reads
    tensors = {name: (random_blocks(TYPES[name], rows[name]), TYPES[name]) for name in names}
    want = as_torch({name: gguf.dequantize(*pair) for name, pair in tensors.items()})
    path = write(tmp_path / "a.gguf", tensors)

    (found,) = run_cli("inspect", path, "--stats", "--json").json["result"]["weights"]
    assert found["quantized"] == {f"GGUF {name}": 1 for name in names}
    assert found["parameters"] == sum(value.numel() for value in want.values())
    assert found["bytes"] == sum(blocks.nbytes for blocks, _ in tensors.values())
    assert code_of(ckpttool.load, path) == "quantized"
    assert refusal("average", path, path, "-o", "mean.pth") == "quantized"
    hint = run_cli("convert", path, "a.safetensors", expect=2).stderr
    run_cli("convert", path, "a.safetensors", re.search(r"--\w+", hint)[0])
    assert_identical(load_file(tmp_path / "a.safetensors"), want, ordered=False)


def test_a_scheme_that_the_library_cannot_decode(tmp_path):
    path = write(tmp_path / "a.gguf", {"w": (np.zeros((2, 292), np.uint8), TYPES.Q8_K)})
    assert ckpttool.inspect(path).tensors["w"] == ((2, 256), "Q8_K")
    assert code_of(ckpttool.load, path, dequantize=True) == "unsupported-format"


# Loading into a model


@pytest.mark.parametrize(
    "architecture",
    ["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi3", "starcoder2", "gpt2"],
)
def test_auto_gives_the_sources_outputs(tmp_path, architecture):
    source, model = built(architecture), built(architecture, seed=2)
    path = write_model(tmp_path / "a.gguf", source, architecture)
    notes = ckpttool.load_into(model, path, auto=True).notes
    assert_same_outputs(model, source)
    assert {note.level for note in notes} == {"info"}


@pytest.mark.parametrize("command", ["fix", "diff"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_the_saved_recipe_replays(tmp_path, architecture, command):
    source, recipe = built(architecture), tmp_path / "r.toml"
    path = write_model(tmp_path / "a.gguf", source, architecture)
    if command == "fix":
        assert ckpttool.fix(path, model=source, auto=True, save_recipe=recipe).ok
    else:
        assert not ckpttool.diff(path, source, save_recipe=recipe).ok
        recipe.write_text(recipe.read_text().replace("unproven = true", ""))
    model = built(architecture, seed=2)
    assert ckpttool.diff(path, model, recipe=recipe).ok
    model.load_state_dict(ckpttool.load(path, recipe=recipe))
    assert_same_outputs(model, source)


@pytest.mark.parametrize(
    ("saved_from", "architecture", "heads", "is_right"),
    [
        ("llama", "llama", 4, True),
        ("llama", "llama", 2, False),
        ("llama", "gemma", 4, False),
        ("llama", "qwen2", 4, False),
        ("gemma", "qwen2", 4, False),
    ],
)
def test_another_files_recipe_is_right_or_refused(
    tmp_path, saved_from, architecture, heads, is_right
):
    first, recipe = built(saved_from, tie_word_embeddings=True), tmp_path / "r.toml"
    path = write_model(tmp_path / "a.gguf", first, saved_from)
    ckpttool.fix(path, model=first, auto=True, save_recipe=recipe)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    sizes |= {"head_dim": 32 // heads, "tie_word_embeddings": True}
    source, model = built(architecture, seed=2, **sizes), built(architecture, seed=3, **sizes)
    path = write_model(tmp_path / "b.gguf", source, architecture)
    if is_right:
        ckpttool.load_into(model, path, recipe=recipe)
    else:
        assert code_of(ckpttool.load, path, recipe=recipe) == "foreign-layout"
        assert not ckpttool.diff(path, model, recipe=recipe).ok
        ckpttool.load_into(model, path, auto=True)
    assert_same_outputs(model, source)


@pytest.mark.parametrize(
    ("architecture", "kind"), [("gemma", "llama"), ("llama", "gemma"), ("llama", "granite")]
)
def test_another_kind_of_model_is_refused(tmp_path, architecture, kind):
    source, model = (built(one, tie_word_embeddings=True) for one in (architecture, kind))
    path = write_model(tmp_path / "a.gguf", source, architecture)
    assert code_of(ckpttool.load_into, model, path, auto=True) == "mismatch"
    notes = ckpttool.load_into(model, path, auto=True, allow="foreign-layout").notes
    assert "foreign-layout" in [note.code for note in notes]
    model.save_pretrained(tmp_path / "model")
    assert not ckpttool.fix(path, tmp_path / "a.pth", like=tmp_path / "model", auto=True).ok
    assert ckpttool.fix(path, tmp_path / "b.pth", like=model.state_dict(), auto=True).ok


def test_a_mistral_is_written_as_a_llama(tmp_path):
    source, model = built("mistral"), built("mistral", seed=2)
    ckpttool.load_into(model, write_model(tmp_path / "a.gguf", source, "llama"), auto=True)
    assert_same_outputs(model, source)


def test_a_quantized_llama(tmp_path, llama, blank):
    tensors = as_converted(llama, "llama")
    matrices = [key for key, value in tensors.items() if value.ndim == 2]
    tensors |= {key: (gguf.quantize(tensors[key], TYPES.Q4_0), TYPES.Q4_0) for key in matrices}
    path = write_model(tmp_path / "a.gguf", llama, "llama", tensors)
    for matrix in (one.data for one in llama.parameters() if one.ndim == 2):
        codes = gguf.quantize(matrix.numpy(), TYPES.Q4_0)
        matrix.copy_(torch.from_numpy(gguf.dequantize(codes, TYPES.Q4_0)))
    assert code_of(ckpttool.load_into, blank, path, auto=True) == "quantized"
    ckpttool.load_into(blank, path, auto=True, dequantize=True)
    assert_same_outputs(blank, llama)

    recipe, plain = tmp_path / "r.toml", write_model(tmp_path / "b.gguf", llama, "llama")
    ckpttool.fix(path, model=blank, auto=True, dequantize=True, save_recipe=recipe)
    for file, dequantize in ((path, False), (path, True), (plain, False)):
        state = ckpttool.load(file, recipe=recipe, dequantize=dequantize)
        assert_identical(state, llama.state_dict(), ordered=False)


def test_wrappers_prefixes_and_exclusions(path, llama, blank):
    ckpttool.load_into(blank.model, path, auto=True, exclude="output.weight")
    assert_same_outputs(blank.model, llama.model)
    model = built("llama", seed=3, attention_bias=True)
    head, wrapped = model.lm_head.weight.clone(), nn.DataParallel(nn.ModuleDict({"text": model}))
    ckpttool.load_into(wrapped, path, auto=True, exclude="text.lm_head.*")
    assert_same_outputs(model.model, llama.model)
    assert torch.equal(model.lm_head.weight, head)


def test_an_absent_head_is_the_embedding(tmp_path):
    source, model = built("llama", tie_word_embeddings=True), built("llama", seed=2)
    ckpttool.load_into(model, write_model(tmp_path / "a.gguf", source, "llama"), auto=True)
    assert_same_outputs(model, source)


def test_renaming_alone_never_loads_permuted_rows(path, llama, blank):
    renames = dict(zip(as_converted(llama, "llama"), llama.state_dict(), strict=True))
    assert code_of(ckpttool.load, path, rename=renames) == "foreign-layout"
    assert code_of(ckpttool.load_into, blank, path, rename=renames) == "foreign-layout"
    assert not ckpttool.diff(path, blank, rename=renames).ok
    ckpttool.load_into(blank, path, rename=renames, auto=True)
    assert_same_outputs(blank, llama)


def renamed(model, names):
    """Its weights, with these segments replaced."""
    pattern = "|".join(map(re.escape, names))
    state = model.state_dict()
    return {re.sub(pattern, lambda match: names[match[0]], key): state[key] for key in state}


def test_metas_names_keep_the_rows_and_other_names_are_refused(tmp_path, path, llama):
    names = {
        "model.": "", "embed_tokens": "tok_embeddings", "self_attn": "attention", "q_proj": "wq",
        "k_proj": "wk", "v_proj": "wv", "o_proj": "wo", "mlp": "feed_forward", "gate_proj": "w1",
        "down_proj": "w2", "up_proj": "w3", "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm", "lm_head": "output",
    }  # fmt: skip
    like = renamed(llama, names)
    assert ckpttool.fix(path, tmp_path / "meta.pth", like=like, auto=True).ok
    want = dict(zip(like, as_torch(as_converted(llama, "llama")).values(), strict=True))
    assert_identical(ckpttool.load(tmp_path / "meta.pth"), want, ordered=False)
    like = renamed(llama, {"self_attn": "attn"})  # as torchtune, which pairs rows as Meta does
    assert not ckpttool.fix(path, tmp_path / "other.pth", like=like, auto=True).ok


@pytest.mark.parametrize(("architecture", "heads"), [("granite", 4), ("llama", None), ("llama", 5)])
def test_what_is_not_known_is_refused(tmp_path, architecture, heads):
    model = built(architecture)
    path = write_model(tmp_path / "a.gguf", model, architecture, head_count=heads)
    assert code_of(ckpttool.load_into, model, path, auto=True) == "mismatch"


def test_an_unknown_architecture_loads_on_request(tmp_path):
    source, model = built("olmo2"), built("olmo2", seed=2)
    path = write_model(tmp_path / "a.gguf", source, "olmo2")
    notes = ckpttool.load_into(model, path, auto=True, allow="foreign-layout").notes
    assert "foreign-layout" in [note.code for note in notes]
    assert_same_outputs(model, source)


def test_a_converted_file_is_still_ggufs(tmp_path, path, llama, blank):
    for name in ("a.pth", "a.safetensors"):
        ckpttool.convert(path, tmp_path / name)
    assert code_of(ckpttool.load_into, blank, tmp_path / "a.pth", auto=True) == "mismatch"
    ckpttool.load_into(blank, tmp_path / "a.safetensors", auto=True)
    assert_same_outputs(blank, llama)


def test_torchs_own_names_load_as_they_are(tmp_path):
    source, model = nn.Linear(4, 4), nn.Linear(4, 4)
    arrays = {f"net.{key}": value.numpy() for key, value in source.state_dict().items()}
    ckpttool.load_into(model, write(tmp_path / "a.gguf", arrays, "flux"))
    assert_identical(model.state_dict(), source.state_dict())


SCALED = {
    "rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 16,
}  # fmt: skip


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"rms_norm_eps": 1e-2},
        {"rope_parameters": SCALED | {"rope_theta": 5e5}},
        {"rope_parameters": SCALED | {"factor": 32.0}},
        {"rope_parameters": SCALED | {"original_max_position_embeddings": 64}},
        {"rope_parameters": None},
        {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4},
    ],
    ids=lambda other: next(iter(other), "same"),
)
def test_settings_that_are_not_the_models_are_refused(tmp_path, other):
    source = built("llama", rope_parameters=SCALED)
    model = built("llama", seed=2, **{"rope_parameters": SCALED, **other})
    factors = built("llama").model.rotary_emb.inv_freq / source.model.rotary_emb.inv_freq
    tensors = {"rope_freqs.weight": factors.numpy(), **as_converted(source, "llama")}
    path = write_model(tmp_path / "a.gguf", source, "llama", tensors)
    assert has_other_settings(model, path) == bool(other)
    assert torch.equal(logits(model), logits(source)) != bool(other)


def has_other_settings(model, path):
    """Load in any case, and say whether that had to be allowed."""
    try:
        ckpttool.load_into(model, path, auto=True)
    except ckpttool.CheckpointError as error:
        assert error.code == "other-settings"
        ckpttool.load_into(model, path, auto=True, allow=[error.code])
        return True
    return False


@pytest.mark.parametrize(
    ("architecture", "options", "stated"),
    [
        ("gemma2", {"sliding_window": 2}, {"sliding_window": 2}),
        ("phi3", {"sliding_window": 2}, {"sliding_window": 2}),
        ("gemma2", {"final_logit_softcapping": 2.0}, {"final_logit_softcapping": 2.0}),
        ("gemma2", {"attn_logit_softcapping": 2.0}, {"attn_logit_softcapping": 2.0}),
        ("phi3", {"partial_rotary_factor": 0.5}, {"rope_dimension_count": 4, "sliding_window": 0}),
    ],
)
def test_stated_settings_are_compared(tmp_path, architecture, options, stated):
    source = built(architecture, **options)
    path = write_model(tmp_path / "a.gguf", source, architecture, **stated)
    for model in (built(architecture), source):
        assert has_other_settings(model, path) == (model is not source)


def test_the_ropes_tables_and_lengths_are_compared(tmp_path):
    def phi(factor=2.0, length=16):
        rope = {"rope_type": "longrope", "short_factor": [factor] * 4, "long_factor": [3.0] * 4}
        return built("phi3", rope_parameters=rope, original_max_position_embeddings=length)

    tensors = as_converted(phi(), "phi3")
    for size, factor in (("short", 2), ("long", 3)):
        tensors[f"rope_factors_{size}.weight"] = np.full(4, factor, "f4")
    path = write_model(tmp_path / "a.gguf", phi(), "phi3", tensors, rope_scaling_orig_ctx_len=16)
    found = [has_other_settings(one, path) for one in (phi(), phi(factor=1.0), phi(length=32))]
    assert found == [False, True, True]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "granite"])
def test_diff_proves_the_pairing_with_a_twin(tmp_path, architecture):
    source = built(architecture)
    path, twin = write_model(tmp_path / "a.gguf", source, architecture), source.state_dict()
    causes = ckpttool.diff(path, twin).causes
    proven = [step for cause in causes if cause.certainty == "proven" for step in cause.steps]
    exact = {k: v for k, v in twin.items() if architecture != "gemma3" or "norm" not in k}
    state = ckpttool.load(path, recipe=proven)
    assert_identical({k: v for k, v in state.items() if k in twin}, exact, ordered=False)
    steps = [step for cause in causes for step in cause.steps]
    torch.testing.assert_close(ckpttool.load(path, recipe=steps), twin)


def test_diff_proves_nothing_of_another_model(path, blank):
    assert "proven" not in [
        cause.certainty for cause in ckpttool.diff(path, blank.state_dict()).causes
    ]
