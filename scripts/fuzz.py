"""Fuzz the parsers with atheris: `python scripts/fuzz.py [TARGET...] [--seconds N]`.

Needs `pip install atheris` beside the test dependencies. The seeds are the tests' own samples.
An input that ends in anything but a result or a CheckpointError is saved under --findings.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# Target -> the samples that seed it, and the one file in each that the fuzzer's bytes replace.
# A ZIP member is replaced under a fresh CRC, or no mutation would get past the check.
TARGETS = {
    "pickle": (["zip", "module", "special"], "data.pkl"),
    "torchscript": (["script"], "data.pkl"),
    "zip": (["zip", "deflated", "script"], None),
    "legacy": (["legacy", "pickle"], None),
    "salvage": (["cut-zip", "cut-deflated", "cut-legacy", "cut-safetensors"], None),
    "tar": (["tar"], None),
    "safetensors": (["safetensors"], None),
    "index": (["shards"], "model.safetensors.index.json"),
    "dcp": (["dcp"], ".metadata"),
    "recipe": (["recipe"], None),
    "zip-archive": (["in-zip"], None),
    "tar-archive": (["in-tar"], None),
    "gzip": (["in-gzip"], None),
    "npz": (["arrays.npz", "small.npz"], None),
    "onnx": (["onnx"], None),
    "gguf": (["gguf"], None),
    "keras": (["keras2.h5", "keras3.weights.h5", "keras3.keras"], None),
    "flax": (["flax.msgpack"], None),
    "index-page": (["page"], None),
}
# Likewise for trainers' folders: the sample, and a glob of its one file. Of a ZIP, its pickle.
FOLDERS = {
    "zero2": ("zero2/global_step2", "mp_rank*"),
    "zero2-optimizer": ("zero2/global_step2", "*rank_1_*optim*"),
    "zero3": ("zero3/global_step2", "*rank_0_*model*"),
    "dtensor": ("fsdp2-tp", "*rank_0.pt"),
    "sharded-tensor": ("fsdp1", "*rank_1.pt"),
    "slices": ("slices", "shard-00002*"),
    "consolidated": ("consolidated", "*.00.pth"),
    "params": ("consolidated", "params.json"),
    "adapter": ("adapter", "*.safetensors"),
    "adapter-config": ("adapter", "adapter_config.json"),
    "config": ("base", "config.json"),
    **{
        name: (name, "*.safetensors")
        for name in ("nf4", "int8", "gptq", "awq", "compressed", "mxfp4")
    },
    **{f"{name}-config": (name, "config.json") for name in ("gptq", "awq", "compressed")},
}


def write_samples(folder: Path) -> None:
    import torch

    from tests.foreign.exported import INPUTS, Recurrent
    from tests.foreign.gguf_files import write_sample
    from tests.foreign.layered_files import write_layered_samples
    from tests.recipes.test_steps import SAMPLE, as_saved, before_version_1
    from tests.samples import write_all, write_archives
    from tests.tensor.test_tensors import special_tensors

    warnings.simplefilter("ignore")
    write_archives(folder, write_all(folder))
    write_layered_samples(folder)
    for name in ("zip", "deflated", "legacy", "safetensors"):
        (folder / f"cut-{name}").write_bytes((folder / name).read_bytes()[:-40] + bytes(8))
    (folder / "page").write_text(
        "<title>Index of /a</title><a href=\"b/\">b</a><a href='/a/c%20.pt?x'>"
    )
    write_sample(folder / "gguf")
    torch.onnx.export(Recurrent(), (INPUTS["Recurrent"](),), folder / "onnx", dynamo=False)
    shutil.copy(SAMPLE, folder / "recipe")
    torch.save(as_saved(before_version_1()), folder / "for-recipe")
    weight = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.complex64))
    optimizer = torch.optim.SGD([weight], 0.1).state_dict()
    optimizer["param_groups"][0]["param_names"] = ["module.w"]
    extra = {"size": torch.Size([1]), "set": {1}, "bytes": b"\xff", "device": torch.device("cpu")}
    state = {"w": weight, "c": weight.data.conj().t(), "_extra_state": extra, **special_tensors()}
    torch.save({"model": state, "optimizer": optimizer}, folder / "special")


def write_folders(folder: Path) -> None:
    import torch

    from tests.lora.conftest import adapted, llama, saved
    from tests.quantized.folders import SAMPLES
    from tests.trainers import test_meta_files, zero_files
    from tests.trainers.models import built, run_ranks

    run_ranks("tests.trainers.sharding_job", 4, folder, env={"PYTHONPATH": sys.path[0]})
    for stage in (2, 3):
        zero_files.write(built(), folder / f"zero{stage}", stage, 2, torch.bfloat16)
    test_meta_files.write(folder / "consolidated", 4)
    saved(base := llama(tie_word_embeddings=True), folder / "base")
    settings = {"target_modules": ["embed_tokens", "q_proj"], "alpha_pattern": {"q_proj": 2}}
    saved(adapted(base, use_dora=True, **settings), folder / "adapter")
    for name, write in SAMPLES.items():
        write(folder / name)


def zip_members(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


class Victim(NamedTuple):
    seeds: dict[str, bytes]
    path: Path  # of the file that the fuzzer's bytes go into
    attempt: Callable[[bytes], object]


def in_a_folder(target: str, samples: Path, work: Path) -> Victim:
    from tests.safety.mutation import convert_folder, write_mutated

    name, glob = FOLDERS[target]
    folder = shutil.copytree(samples / name, work / "input")
    path = next(folder.glob(glob))
    whole = path.read_bytes()
    source = samples / "base" if name == "adapter" else folder
    adapters = {"adapter": [str(folder)], "base": [str(samples / "adapter")]}.get(name, [])

    def attempt(data: bytes) -> None:
        path.write_bytes(whole)
        write_mutated(path, lambda _: data)
        convert_folder(source, work, lora=adapters, fold=True, dequantize=True)

    seed = zip_members(path)["data.pkl"] if zipfile.is_zipfile(path) else whole
    return Victim({target: seed}, path, attempt)


def in_a_sample(target: str, samples: Path, work: Path) -> Victim:
    from ckpttool._io.remote.web import index_page
    from tests.safety.mutation import exercise, replay

    names, member = TARGETS[target]
    source, seeds = work / "input", {}
    is_folder = (samples / names[0]).is_dir()
    archives = [zip_members(samples / name) for name in names] if member and not is_folder else []
    for number, name in enumerate(names):
        if archives:
            seeds[name] = bytes([number]) + archives[number]["data.pkl"]
        else:
            seeds[name] = (samples / name / (member or "")).read_bytes()
    if is_folder:
        shutil.copytree(samples / names[0], source)
    path = source / (member or "") if is_folder else source

    def attempt(data: bytes) -> None:
        if archives and data:  # the first byte picks the sample that lends its storages
            with zipfile.ZipFile(path, "w") as archive:
                for name, body in {**archives[data[0] % len(archives)], member: data[1:]}.items():
                    archive.writestr(f"a/{name}", body)
        else:
            path.write_bytes(data)
        if target == "recipe":
            replay(source, work, samples / "for-recipe")
        elif target == "index-page":
            names = index_page(data.decode(errors="replace"), "http://127.0.0.1/a/") or {}
            assert not any("/" in name or name == ".." for name in names)
        else:
            exercise(source, work, samples / "zip")

    return Victim(seeds, path, attempt)


def fuzz(target: str, samples: Path, findings: Path, seconds: int) -> None:
    """Runs in a process of its own, which libFuzzer ends."""
    import atheris

    with atheris.instrument_imports(include=["ckpttool"]):
        importlib.import_module("tests.safety.mutation")
        for name in (
            "remote.web",
            "archives.tar_listing",
            "salvage.remains",
            "foreign.gguf_header",
        ):
            importlib.import_module(f"ckpttool._io.{name}")
        for listed in importlib.import_module("ckpttool._io.registry").FORMATS:
            listed.load()
        importlib.import_module("ckpttool._weights.dequantizing.step")

    corpus = (work := samples.parent / target) / "corpus"
    corpus.mkdir(parents=True)
    victim = (in_a_folder if target in FOLDERS else in_a_sample)(target, samples, work)
    for name, seed in victim.seeds.items():
        (corpus / name).write_bytes(seed)

    def attempt(data: bytes) -> None:
        try:
            victim.attempt(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{target}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not (findings / place).exists():  # note it once, and keep looking
                shutil.copy(victim.path, findings / place)
                (findings / f"{place}.txt").write_text(traceback.format_exc(), errors="replace")

    flags = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024", "-verbosity=0"]
    flags += ["-print_final_stats=1", f"-artifact_prefix={findings}/{target}-"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], attempt)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="*", help=f"of {', '.join(TARGETS | FOLDERS)}; by default all"
    )
    parser.add_argument("--seconds", type=int, default=240, help="for each target")
    parser.add_argument("--findings", type=Path, default=Path("build/findings"))
    parser.add_argument("--samples", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.findings.mkdir(parents=True, exist_ok=True)
    if options.samples:
        fuzz(options.targets[0], options.samples, options.findings, options.seconds)
    # Every run syncs its output, which is far quicker in memory.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as work:
        samples = Path(work) / "samples"
        samples.mkdir()
        write_samples(samples)
        write_folders(samples)
        for target in options.targets or TARGETS | FOLDERS:
            command = [sys.executable, __file__, target, "--samples", str(samples)]
            command += ["--seconds", str(options.seconds), "--findings", str(options.findings)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            runs = [line for line in done.stderr.splitlines() if "executed_units" in line]
            print(target, f"{runs[0].split()[-1]} inputs" if runs else done.stderr, flush=True)
            if done.returncode:
                (options.findings / f"{target}-stopped.txt").write_text(done.stderr[-8000:])
    found = sorted(path.name for path in options.findings.iterdir())
    print("\n".join(found) or "no findings")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
