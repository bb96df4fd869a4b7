"""Fuzz the parsers with atheris: `python scripts/fuzz.py [TARGET...] [--seconds N]`.

Needs `pip install atheris` beside the test dependencies. The seeds are the tests' own samples.
An input that ends in anything but a result or a CheckpointError is saved under --findings.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# Target -> the samples that seed it, and the one file in each that the fuzzer's bytes replace.
# A ZIP member is replaced under a fresh CRC, or no mutation would get past the check.
TARGETS = {
    "pickle": (["zip", "module", "special"], "data.pkl"),
    "torchscript": (["script"], "data.pkl"),
    "zip": (["zip", "deflated", "script"], None),
    "legacy": (["legacy", "pickle"], None),
    "tar": (["tar"], None),
    "safetensors": (["safetensors"], None),
    "index": (["shards"], "model.safetensors.index.json"),
    "dcp": (["dcp"], ".metadata"),
    "recipe": (["recipe"], None),
}


def write_samples(folder: Path) -> None:
    import torch

    from tests.recipes.test_steps import SAMPLE, as_saved, before_version_1
    from tests.samples import write_all
    from tests.tensor.test_tensors import special_tensors

    warnings.simplefilter("ignore")
    write_all(folder)
    shutil.copy(SAMPLE, folder / "recipe")
    torch.save(as_saved(before_version_1()), folder / "for-recipe")
    weight = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.complex64))
    optimizer = torch.optim.SGD([weight], 0.1).state_dict()
    optimizer["param_groups"][0]["param_names"] = ["module.w"]
    extra = {"size": torch.Size([1]), "set": {1}, "bytes": b"\xff", "device": torch.device("cpu")}
    state = {"w": weight, "c": weight.data.conj().t(), "_extra_state": extra, **special_tensors()}
    torch.save({"model": state, "optimizer": optimizer}, folder / "special")


def zip_members(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def fuzz(target: str, samples: Path, findings: Path, seconds: int) -> None:
    """Runs in a process of its own, which libFuzzer ends."""
    import atheris

    with atheris.instrument_imports(include=["ckpttool"]):
        from tests.safety.mutation import exercise, replay

    names, member = TARGETS[target]
    work = samples.parent / target
    corpus, source = work / "corpus", work / "input"
    corpus.mkdir(parents=True)
    is_folder = (samples / names[0]).is_dir()
    archives = [zip_members(samples / name) for name in names] if member and not is_folder else []
    for number, name in enumerate(names):
        if archives:
            seed = bytes([number]) + archives[number]["data.pkl"]
        else:
            seed = (samples / name / (member or "")).read_bytes()
        (corpus / name).write_bytes(seed)
    if is_folder:
        shutil.copytree(samples / names[0], source)

    def attempt(data: bytes) -> None:
        victim = source / (member or "") if is_folder else source
        if archives and data:  # the first byte picks the sample that lends its storages
            with zipfile.ZipFile(victim, "w") as archive:
                for name, body in {**archives[data[0] % len(archives)], member: data[1:]}.items():
                    archive.writestr(f"a/{name}", body)
        else:
            victim.write_bytes(data)
        try:
            if target == "recipe":
                replay(source, work, samples / "for-recipe")
            else:
                exercise(source, work, samples / "zip")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{target}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not (findings / place).exists():  # note it once, and keep looking
                shutil.copy(victim, findings / place)
                (findings / f"{place}.txt").write_text(traceback.format_exc(), errors="replace")

    flags = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024", "-verbosity=0"]
    flags += ["-print_final_stats=1", f"-artifact_prefix={findings}/{target}-"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], attempt)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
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
        for target in options.targets or TARGETS:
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
