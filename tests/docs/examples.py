"""Running the examples in the docs. `python -m tests.docs.examples` rewrites their output."""

import contextlib
import io
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from ckpttool._base import codes
from ckpttool._cli.commands import run
from ckpttool._cli.manual import COMMANDS
from tests.models import HandNorm, Language, Net, trained
from tests.port import models as written
from tests.repair.zoo import ROWS, Patches, Transformer, linears

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "docs/troubleshooting.md",
    "docs/recipes.md",
    "docs/proof.md",
    "docs/runs.md",
    "docs/best.md",
    "docs/repair.md",
    "docs/averages.md",
    "docs/resuming.md",
    "docs/validation.md",
    "docs/library.md",
    "docs/json.md",
]

NETS = """\
import torch
from tests.models import Language, Net, group_norm
from tests.port import models as written
from tests.repair.zoo import Conv1D, Patches, Transformer, linears

def Old():
    return written.Language(order="vqk")

def New():
    return written.Language("layers", layout="heads")

def Changed():
    model = Old()
    model.blocks[1].mlp.activation = written.nn.GELU()
    return model

def GroupNormNet():
    return Net(norm=group_norm)

def Split(**options):
    return Transformer("llama", **options)

def Fused():
    return Split(qkv=True)

def Transposed():
    return Split(layer=Conv1D)

class Shifted(Net):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(3, 1, 1)

    def forward(self, x):
        return super().forward(x - self.mean)

class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + 1
        return super().forward(x)

def Pair():
    return linears("first", "second", declared=["second", "first"])
"""


def make_files(folder):
    """What the examples refer to: the demo's own files, and one for each trouble."""
    shutil.copy(ROOT / "scripts" / "digits.py", folder)
    subprocess.run(
        [sys.executable, "digits.py", "train"], cwd=folder, check=True, capture_output=True
    )
    (folder / "nets.py").write_text(NETS)
    net, wrapped = trained(), nn.DataParallel(trained()).state_dict()
    optimizer = torch.optim.SGD(net.parameters(), 0.1).state_dict()
    renamed = {key.replace("blocks", "features"): value for key, value in net.state_dict().items()}
    files = {
        "compiled.pth": torch.compile(net, backend="eager").state_dict(),
        "last.pth": {"model": wrapped, "optimizer": optimizer, "args": Namespace(lr=0.1)},
        "run.pth": {"model": wrapped, "ema": trained(1).state_dict(), "epoch": 90},
        "lightning.ckpt": {"state_dict": {f"model.{k}": v for k, v in net.state_dict().items()}},
        "pretrained.pth": trained(classes=1000).state_dict(),
        "old.pth": renamed,
        "handmade.pth": trained(norm=HandNorm).state_dict(),
        "whole.pth": nn.DataParallel(net),
        "tied.pth": trained(factory=Language).state_dict(),
        **{f"epoch{n}.pth": trained(n, Net).state_dict() for n in (8, 9)},
    }
    normed, ema, pair = trained(), trained(1), linears("enc", "second")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the older spelling, which the page's title has
        nn.utils.weight_norm(normed.head)
    adam = torch.optim.Adam(pair.parameters())
    pair(ROWS).sum().backward()
    adam.step()
    flat = {f"ema_{key.replace('.', '_')}": value for key, value in ema.state_dict().items()}
    files |= {
        "split.pth": Transformer("llama").state_dict(),
        "lm.pth": written.trained(written.Language(order="vqk")).state_dict(),
        "vit.pth": Patches().state_dict(),
        "normed.pth": normed.state_dict(),
        "constant.pth": {**net.state_dict(), "position_ids": torch.arange(8)},
        "private.pth": {f"_module.{key}": value for key, value in net.state_dict().items()},
        "hooked.pth": {**net.state_dict(), **flat},
        "shadow.pth": {"model": net.state_dict(), "ema": {"shadow_params": [*ema.parameters()]}},
        "adam.pth": {"model": pair.state_dict(), "optimizer": adam.state_dict()},
    }
    save_file(linears("left", "other").state_dict(), folder / "sorted.safetensors")
    arrays = {key: value.numpy() for key, value in net.state_dict().items()}
    (folder / "arrays.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "a lab"}))
    for name, content in files.items():
        torch.save(content, folder / name)
    (folder / "download.pth").write_bytes((folder / "old.pth").read_bytes()[:2048])
    (folder / "full-disk.pth").write_bytes((folder / "adam.pth").read_bytes()[:3584])
    make_a_run(folder / "run")


def make_a_run(folder):
    """Its head is thrown off in the fifth epoch, and gives NaN in the seventh."""
    folder.mkdir()
    model = trained()
    for epoch in range(1, 8):
        for parameter in model.parameters():
            parameter.data += 0.01 * 0.8**epoch * torch.randn_like(parameter)
        model.head.weight.data *= {5: 4, 7: torch.nan}.get(epoch, 1)
        state = {"model": nn.DataParallel(model).state_dict(), "epoch": epoch}
        torch.save(state, folder / f"epoch{epoch}.pth")


def output_of(command):
    words = shlex.split(command.replace("\\\n", " "))
    if words[0] == "cat":
        return Path(words[1]).read_text(encoding="utf-8")
    assert words[0] == "ckpttool"
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        run(words[1:])
    return out.getvalue().replace(os.path.join(os.getcwd(), ""), "")


def rerun(text):
    """The page with fresh output in each console block. Its Python blocks must not raise."""
    scope = {}

    def refresh(block):
        kind, body = block.groups()
        if kind == "python":
            with contextlib.redirect_stdout(io.StringIO()):
                exec(body, scope)
            return block[0]
        commands = re.findall(r"^\$ ((?:.*\\\n)*.*)\n", body, re.M)
        return "```console\n" + "".join(f"$ {c}\n{output_of(c)}" for c in commands) + "```"

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return re.sub(r"```(console|python)\n(.*?)```", refresh, text, flags=re.S)


def with_reference(text):
    """The page with each command's `--help` at its end."""
    sections = (
        f"\n## {name}\n\n```text\n{output_of(f'ckpttool {name} --help')}```\n" for name in COMMANDS
    )
    return text.partition("\n## inspect\n")[0] + "".join(sections)


def page_of_codes():
    def table(header, rows):
        lines = [header, ["---"] * len(header), *([f"`{code}`", *rest] for code, *rest in rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    notes = ((code, *row) for code, row in codes.NOTES.items() if code not in codes.REFUSALS)
    return (
        "# Codes\n\nPrograms should act on these codes, since messages may change. "
        "A code that was released stays.\n\n"
        "## Causes\n\n`diff` gives each change one of these. "
        "[Troubleshooting](troubleshooting.md)\nshows "
        "how to mend the usual ones.\n\n"
        + table(["Code", "The changes come from"], codes.CAUSES.items())
        + "\n## Refusals\n\nThe result could be wrong, or a mere part, so nothing is written or "
        "loaded: the command exits 2,\nand the library raises a `CheckpointError`. `--allow CODE`, "
        "or `allow=[CODE]`, turns one of these\ninto a warning. No other error can be allowed. "
        "`inspect`, `diff` and `history` only look, so they\nalways go on, with the warning.\n\n"
        + table(["Code", "Meaning"], codes.REFUSALS.items())
        + "\n## Notes\n\nAn `info` says what was done. A `warning` is a doubt, which the "
        "library raises as a\n`CheckpointWarning`. An `error` fails `compare`, or a check of "
        "`validate`. `inspect` also reports, as\nnotes, the errors that would stop `fix`.\n\n"
        + table(["Code", "Level", "Meaning"], notes)
        + "\n## Errors\n\nThe command exits 2, or 130 if it was interrupted. "
        "The library raises a `CheckpointError`.\n\n"
        + table(["Code", "Meaning"], codes.ERRORS.items())
    )


@contextlib.contextmanager
def in_a_copy_of(folder):
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(folder, scratch, dirs_exist_ok=True))
        sys.path.insert(0, scratch)
        try:
            yield
        finally:
            os.chdir(before)
            sys.path.remove(scratch)


if __name__ == "__main__":
    os.environ["COLUMNS"] = "80"
    with tempfile.TemporaryDirectory() as made:
        make_files(Path(made))
        for page in PAGES:
            with in_a_copy_of(made):
                (ROOT / page).write_text(rerun((ROOT / page).read_text()))
    reference = ROOT / "docs" / "commands.md"
    reference.write_text(with_reference(reference.read_text()))
    (ROOT / "docs" / "codes.md").write_text(page_of_codes())
