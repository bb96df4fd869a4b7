"""The public surface. Anything here may grow; nothing may go or change its meaning."""

import dataclasses
import inspect

import click
import pytest
import torch

import ckpttool
from ckpttool._cli.commands import cli
from ckpttool._cli.manual import COMMANDS
from tests.models import trained

KEYS = (
    "--select --rename --exclude --recipe --fold --lora --lora-alpha --no-unwrap --no-verify "
    "--allow --variant --dequantize --lora-scale"
)
MODEL = "--model --model-arg"
INPUT = "--data --data-arg --batch-size --input-shape --input-dtype --forward --device"
METRIC = "--metric --lower-is-better"
FLAGS = {
    "inspect": "--select --variant --depth --stats --no-verify --plot",
    "fix": f"--output-dir -o --output {KEYS} {MODEL} --like --keep-container --dry-run --force "
    "--auto --adapt --grid --optimizer --salvage --save-recipe",
    "diff": f"{KEYS} {MODEL} --like --select-b --no-values --rtol --atol --all --save-recipe "
    "--ignore-dtype --plot",
    "identify": f"{KEYS} {MODEL}",
    "compare": f"{KEYS} {MODEL} {INPUT} --model-b --model-b-arg --select-b --tolerance "
    f"--dtype {METRIC} --plot --prompt",
    "port": f"{KEYS} {MODEL} {INPUT} --from --from-arg -o --output --save-recipe --force "
    "--tolerance",
    "validate": f"{KEYS} {MODEL} {INPUT} --batches --gpus --update-bn -o --output --force "
    "--bn-method --data-parallel --memory --seed --no-agreement --auto --adapt --min-accuracy "
    f"--strict --grid --bn-data --bn-data-arg --dtype --keep-container {METRIC}",
    "best": f"{KEYS} {MODEL} {METRIC} --data --data-arg --bn-data --bn-data-arg --test-data "
    "--test-data-arg --batch-size --batches --forward --bn-method --device --gpus -o --output "
    "--keep-container --force --seed --all --plot",
    "history": f"{KEYS} --plot",
    "convert": f"{KEYS} -o --output --dtype --keep-dtype --config-from --max-shard-size --force "
    "--adapter-format --like",
    "average": f"-o --output {KEYS} --weights --keep-container --force",
}
KEYWORDS = (
    "select=None, rename=None, exclude=(), recipe=None, variant=None, dequantize=False, "
    "fold=False, lora=(), lora_alpha=None, lora_scale=None, unwrap=True, allow=(), verify=True"
)
TARGET = "model=None, model_arg=None, like=None"
REPAIR = "auto=False, adapt=False, grid=None"
SIGNATURES = {
    "load": f"(source, *, device='cpu', {KEYWORDS})",
    "load_into": f"(model, source, *, strict=True, {REPAIR}, device=None, optimizer=None, "
    f"{KEYWORDS})",
    "diff": f"(a, b, *, {TARGET}, select_b=None, values=None, rtol=0.0, atol=0.0, "
    f"ignore_dtype=False, save_recipe=None, progress=False, {KEYWORDS})",
    "inspect": "(source, *, select=None, variant=None, depth=None, stats=False, verify=True, "
    "progress=False)",
    "fix": f"(source, output=None, *, output_dir=None, {TARGET}, {REPAIR}, save_recipe=None, "
    "keep_container=False, optimizer=None, salvage=False, dry_run=False, force=False, "
    f"progress=False, {KEYWORDS})",
    "convert": "(source, output, *, dtype=None, keep_dtype=(), config_from=None, "
    "max_shard_size=None, adapter_format=None, like=None, force=False, progress=False, "
    f"{KEYWORDS})",
    "average": f"(sources, output, *, weights=None, keep_container=False, force=False, "
    f"progress=False, {KEYWORDS})",
    "best": "(sources, model, data, *, model_arg=None, data_arg=None, bn_data=None, "
    "bn_data_arg=None, test_data=None, test_data_arg=None, batch_size=None, batches=None, "
    "forward=None, metric=None, lower_is_better=None, bn_method=None, device=None, gpus=None, "
    "output=None, keep_container=False, force=False, seed=0, distributed=False, progress=False, "
    f"{KEYWORDS})",
    "identify": f"(source, model=None, *, arguments=None, progress=False, {KEYWORDS})",
    "history": f"(sources, *, progress=False, {KEYWORDS})",
    "validate": f"(source, model, *, model_arg=None, {REPAIR}, data=None, data_arg=None, "
    "bn_data=None, bn_data_arg=None, batch_size=None, batches=None, input_shape=None, "
    "input_dtype=None, forward=None, dtype=None, metric=None, lower_is_better=None, "
    "min_accuracy=None, strict=False, device=None, gpus=None, agreement=True, update_bn=False, "
    "output=None, keep_container=False, force=False, bn_method=None, data_parallel=False, "
    "memory=False, seed=0, "
    f"distributed=False, progress=False, {KEYWORDS})",
    "save_recipe": "(steps, path, *, force=False)",
    "compare": "(a, b, batch, *, forward=None, tolerance=None, metric=None, lower_is_better=None)",
    "port": "(source_model, model, batch, *, forward=None, tolerance=None)",
    "update_bn": "(loader, model, device=None, *, method='pooled', distributed=None, forward=None)",
}
RECORDS = {
    "Diff": "ok changes notes causes extras to_dict plot",
    "Change": "key kind a b max_abs rel_l2",
    "Comparison": "ok max_abs relative first_layer notes to_dict plot",
    "BatchNormReport": "ok method batches updated kept notes to_dict",
    "Note": "code message level hint",
}

OUTPUT = "path format written data_bytes shards"
WRITTEN = {
    "": "input output clean weights diff",
    "output": OUTPUT,
    "weights": "path keys wrappers edits steps left_behind",
    "weights.edits": "from to reasons",
}
VALIDATED = (
    "input output checks diff devices batchnorm predictions accuracy hazards memory metric score "
    "score_error"
)
CANDIDATE = "name members path new_statistics score score_error gain gain_error clear"
RUN = "--model tests.models:Net --input-shape 2,3,8,8 --device cpu"
RESULTS = {
    "history a.pth b.pth": (
        0,
        {
            "": "files first_unsound first_layer before_jump last_sound",
            "files": "path sound epoch step scores moved layer layer_moved jump not_finite error",
        },
    ),
    "identify a.pth --model tests.models:Net": (
        0,
        {
            "": "input candidates nearest layers",
            "candidates": "spec arguments prefix undetermined taken",
        },
    ),
    "fix a.pth --output-dir all": (0, {"": "files", "files": f"{WRITTEN['']} ok error notes"}),
    f"compare a.pth b.pth {RUN}": (
        1,
        {
            "": "a b verdict max_abs relative tolerance first_layer growth predictions outputs "
            "layers dtypes rounding fault scores kl",
            "fault": "output axis channel share",
            "predictions": "total changed",
            "outputs": "a b max_abs relative",
            "layers": "name gap",
        },
    ),
    f"port a.pth --from tests.models:Net {RUN}": (
        0,
        {
            "": "input output first_layer matched total max_abs relative tolerance steps unproven "
            "kept dropped dtypes rounding",
            "output": OUTPUT,
        },
    ),
    "best a.pth b.pth --model tests.models:Net --data tests.test_contract:batches --device cpu": (
        0,
        {
            "": "inputs metric candidates winner last_epoch test commands passes output",
            "metric": "name lower_is_better",
            **dict.fromkeys(("candidates", "winner", "last_epoch"), CANDIDATE),
        },
    ),
    "fix a.pth": (0, WRITTEN),
    "convert a.pth out.safetensors": (0, WRITTEN),
    "average a.pth a.pth -o out.pth": (
        0,
        {"": "inputs weights output averaged copied", "output": OUTPUT},
    ),
    "diff a.pth b.pth": (
        1,
        {
            "": "a b keys values_compared changes causes",
            "changes": "key kind a b max_abs rel_l2",
            "changes.a": "dtype shape",
            "causes": "code message keys flags steps certainty lossy advice",
        },
    ),
    "inspect a.pth --stats": (
        0,
        {
            "": "input format file_bytes metadata weights_only_blockers crcs_checked parts weights",
            "parts": "path holds is_weights",
            "weights": "path wrappers tensors parameters bytes dtypes devices ties modules entries "
            "quantized",
            "weights.modules": "name tensors parameters bytes",
            "weights.entries": "key dtype shape stats",
            "weights.entries.stats": "min max mean nan inf",
        },
    ),
    "validate a.pth --model tests.models:Net --data tests.test_contract:batches --device cpu "
    "--update-bn --memory --data-parallel": (
        0,
        {
            "": f"{VALIDATED} files",
            "files": f"{VALIDATED} ok",
            "accuracy": "share right labelled batches",
            "output": OUTPUT,
            "checks": "name status detail hint layer device",
            "devices": "device name batches peak_bytes",
            "batchnorm": "method batches kept layers",
            "batchnorm.layers": "name mean_drift variance_drift",
            "predictions": "total changed labelled accuracy_before accuracy_after",
            "memory": "bytes layers types",
            "memory.layers": "name type layers tensors bytes input_bytes operations",
        },
    ),
}


def batches():
    return [(torch.randn(4, 3, 8, 8), torch.zeros(4, dtype=torch.long))]


def test_the_public_names():
    errors = {"CheckpointError", "MismatchError", "CheckpointWarning"}
    assert set(ckpttool.__all__) == {*SIGNATURES, *RECORDS, *errors, "__version__"}
    assert {name for name in vars(ckpttool) if not name.startswith("_")} < set(ckpttool.__all__)
    assert issubclass(ckpttool.MismatchError, ckpttool.CheckpointError)
    assert issubclass(ckpttool.CheckpointWarning, UserWarning)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(ckpttool, name)).parameters.values()
    bare = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    assert str(bare) == SIGNATURES[name]


@pytest.mark.parametrize("name", RECORDS)
def test_record_fields(name):
    kind = getattr(ckpttool, name)
    assert {*RECORDS[name].split()} <= {*dir(kind), *(one.name for one in dataclasses.fields(kind))}


def test_commands_and_flags():
    commands = {name: cli.get_command(click.Context(cli), name) for name in COMMANDS}
    assert {
        name: {flag for p in command.params if isinstance(p, click.Option) for flag in p.opts}
        for name, command in commands.items()
    } == {name: {*flags.split(), "--json", "--quiet"} for name, flags in FLAGS.items()}


@pytest.mark.parametrize("command", RESULTS, ids=lambda command: command.split()[0])
def test_json_fields_and_exit_codes(net, save, run_cli, command):
    save(torch.nn.DataParallel(net).state_dict()), save(trained(1).state_dict(), "b.pth")
    code, fields = RESULTS[command]

    document = run_cli(*command.split(), "--json", expect=code).json

    notes, result = document.pop("notes"), document.pop("result")
    assert document == {"schema": 1, "command": command.split()[0], "ok": code == 0, "error": None}
    assert all(set(note) == {"code", "message", "level", "hint"} for note in notes)
    for path, names in fields.items():
        value = result
        for step in filter(None, path.split(".")):
            value = value[step][0] if isinstance(value[step], list) else value[step]
        assert set(value) == set(names.split()), path


def test_an_error_in_json_and_the_version(run_cli):
    document = run_cli("fix", "gone.pth", "--json", expect=2).json
    assert set(document.pop("error")) == {"code", "message", "hint"}
    assert document == {"schema": 1, "command": "fix", "ok": False, "notes": [], "result": None}
    assert run_cli("--version").stdout == f"ckpttool {ckpttool.__version__}\n"
