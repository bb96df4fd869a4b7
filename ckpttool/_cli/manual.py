"""The commands: the function that each one calls, its arguments, and its help."""

from typing import NamedTuple


class Command(NamedTuple):
    """A command. Its flags are its function's parameters, as `_base/options.py` defines them."""

    function: str  # a module and a name in it
    arguments: str  # they fill the first parameters; `[B]` is optional, and `FILE...` a list
    help: str


_INSPECT = """Show what a checkpoint holds. Only --stats reads all of its data.

    \b
    Examples:
      ckpttool inspect swa_model.pth
      ckpttool inspect run.ckpt --select state_dict --depth 3 --stats
    """

_FIX = """Write bare weights that load_state_dict accepts.

    Removes DataParallel, DDP, AveragedModel, torch.compile, FSDP and activation checkpoint
    wrappers, and leaves the optimizer behind. FILE is never changed. With a target, exits 1 and
    writes nothing unless the weights fit it. Of several files, a bad one does not stop the others,
    and the exit code is then 2.

    \b
    Examples:
      ckpttool fix swa_model.pth
      ckpttool fix run.ckpt --select ema -o ema.safetensors
      ckpttool fix run/*.pth --output-dir fixed
      ckpttool fix old.pth --model net.py:build --exclude 'head.*'
      ckpttool fix old.pth --model net.py:Net --auto
      ckpttool fix last.pth --keep-container --model net.py:Net --rename enc stem
      ckpttool fix last.pth --salvage
    """

_DIFF = """Say what differs, why, and which flags would mend it.

    Compares A with the checkpoint B, or asks whether it would load into a target. Both sides are
    normalized first; renames apply to A. Exits 0 if they are the same or it fits, and 1 if not.

    \b
    Examples:
      ckpttool diff swa_model.pth last_epoch_model.pth
      ckpttool diff a.pth b.safetensors --atol 1e-6 --all
      ckpttool diff half.pth full.pth --ignore-dtype --rtol 5e-4 --atol 3e-8
      ckpttool diff run.pth run.pth --select model --select-b ema
      ckpttool diff a.pth --model torchvision.models:vgg16 \\
          --model-arg num_classes=10
    """

_IDENTIFY = """Find the architecture and the arguments that a file was saved from.

    With --model, it solves for that constructor's arguments, and lists those that shapes cannot
    show. Without, it searches timm, torchvision and transformers. Exits 1 if nothing fits.

    \b
    Examples:
      ckpttool identify old.pth --model net.py:Net
      ckpttool identify mystery.pth
    """

_COMPARE = """Run two checkpoints on one input, and name the layer at which they diverge.

    Each is loaded strictly, into its own model or both into one. Renames, a recipe and a LoRA
    apply to A.
    Two models' folders need no --model: each is built from its own config. Nor does an ONNX file,
    which onnxruntime runs; its inputs' shapes serve if none are given.
    Exits 0 if the outputs agree, and 1 if they differ or prove nothing.

    \b
    Examples:
      ckpttool compare half.safetensors full.pth --model net.py:Net \\
          --input-shape 2,3,224,224
      ckpttool compare new.pth old.pth --model net.py:Net --model-b old.py:Net \\
          --data data.py:loader
      ckpttool compare merged/ base/ --prompt "The capital of France is"
      ckpttool compare model.pth model.onnx --model net.py:Net
    """

_PORT = """Find the mapping to another implementation, by running both.

    Writes the weights with which the new model computes what the old one does, once a second
    input has proven that. Exits 1, and writes nothing, if no mapping makes the outputs equal.
    An ONNX file is its own old model, and needs no --from.

    \b
    Examples:
      ckpttool port old.pth --from old.py:Net --model new.py:Net \\
          --input-shape 2,3,32,32 -o new.pth
      ckpttool port vit.pth --from hf:vit-base --model timm:vit_base_patch16_224 \\
          --input-shape 1,3,224,224 --save-recipe vit.toml
      ckpttool port model.onnx --model net.py:Net -o model.pth
    """

_VALIDATE = """Reload the weights into the real model, and run it.

    Checks the values and a forward pass on each device. With --data, it also measures accuracy,
    recomputes the BatchNorm statistics and says how stale the file's are. Several files, or a run's
    folder, give a row each; with none, the model is checked as built. Exits 1 if a check fails.
    Under torchrun it joins that job.

    \b
    Examples:
      ckpttool validate swa.pth --model net.py:Net --input-shape 2,3,224,224
      ckpttool validate swa.pth --model net.py:Net --data data.py:loader \\
          --update-bn --gpus 3
      ckpttool validate run/*.pth --model net.py:Net --data data.py:test \\
          --min-accuracy 0.95
      ckpttool validate --model net.py:Net --input-shape 8,64 \\
          --data-parallel --memory
    """

_CONVERT = """Write the weights in another format or dtype, in constant memory.

    FILE may be a file, a model's folder, or a folder that DeepSpeed, FSDP or Meta's code saved.
    An OUT that ends in / is a folder for from_pretrained; one that ends in .safetensors gets that
    format, and any other torch's. Keys are normalized as by fix.

    \b
    Examples:
      ckpttool convert model.pth model.safetensors --dtype bfloat16
      ckpttool convert run/checkpoint-500 out/ --dtype bfloat16
      ckpttool convert base/ out/ --lora run/checkpoint-500
      ckpttool convert model.pth shards --max-shard-size 5GB
    """

_AVERAGE = """Average the weights of several checkpoints.

    Floating tensors are summed in float64 and keep their dtype; everything else comes from the
    last input. The inputs may be wrapped differently, and a run's folder stands for its files.

    \b
    Examples:
      ckpttool average epoch8.pth epoch9.pth epoch10.pth -o swa.pth
      ckpttool average a.pth b.safetensors -o soup.safetensors --weights 3,1
    """

_HISTORY = """Find when a training run went wrong.

    Gives a row for each file, in natural order: the scores that it records, how far its weights
    moved, the layer that moved most, and any NaN or infinity, in the optimizer's state too. Ends
    with the last sound file. Exits 1 if a file is damaged or not finite.

    \b
    Examples:
      ckpttool history run/*.pth
      ckpttool history run/ --select ema
    """

_BEST = """Find the best model that a run holds: an epoch, an EMA, or a mean of files.

    Scores each set of weights in each file, means of the last and the best files, and a greedy
    soup, on --data. A mean or an EMA gets new BatchNorm statistics from --bn-data. A file that is
    damaged or holds NaN is named, and never wins.

    \b
    Examples:
      ckpttool best run/ --model net.py:Net --data data.py:val \\
          --bn-data data.py:train -o best.pth --device all
      ckpttool best run/*.ckpt --model net.py:Net --data data.py:val \\
          --metric loss --test-data data.py:test --keep-container -o best.ckpt
    """

COMMANDS = {
    "inspect": Command("ckpttool._ops.inspect:inspect", "FILE", _INSPECT),
    "fix": Command("ckpttool._ops.fix:fix", "FILE...", _FIX),
    "diff": Command("ckpttool._ops.diff:diff", "A [B]", _DIFF),
    "identify": Command("ckpttool._ops.identifying.identify:identify", "FILE", _IDENTIFY),
    "compare": Command("ckpttool._ops.running.compare:compare_files", "A B", _COMPARE),
    "port": Command("ckpttool._ops.running.port:port_file", "FILE", _PORT),
    "validate": Command("ckpttool._ops.running.validate:validate", "[FILE]...", _VALIDATE),
    "convert": Command("ckpttool._ops.convert:convert", "FILE [OUT]", _CONVERT),
    "average": Command("ckpttool._ops.runs.average:average", "FILE...", _AVERAGE),
    "history": Command("ckpttool._ops.runs.history:history", "FILE...", _HISTORY),
    "best": Command("ckpttool._ops.best.best:best", "FILE...", _BEST),
}
