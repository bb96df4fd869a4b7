"""Every option, defined once: as a keyword in Python, as a flag, and as a hint spells it.

A function that has a parameter of one of these names gives its command that flag.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

# A `key` is text to match keys with, a `pair` is two of those, and an `argument` is NAME=VALUE.
Kind = Literal["text", "key", "pair", "path", "spec", "argument", "count", "integer", "number"]

CAST_DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


class Setting(NamedTuple):
    """An option's definition. The switch `no_unwrap` is the keyword `unwrap=False`."""

    help: str
    metavar: str = ""  # a switch has none
    kind: Kind = "text"
    is_repeated: bool = False
    home: str = "fix"  # the operation that a hint names, if the running one lacks the option
    other_helps: Mapping[str, str] = {}  # by command
    completions: Sequence[str] = ()
    in_python: str = ""  # what takes its place, if it only changes how a result is shown


def _spec(name: str, description: str, home: str = "fix") -> dict[str, Setting]:
    """The option that names the user's code, and the one that gives that code its arguments."""
    about = (
        f"An argument for {flag(name)}: a Python literal, true, false or none, @SPEC for an "
        "object, or else a string."
    )
    return {
        name: Setting(description, "SPEC", "spec", home=home),
        f"{name}_arg": Setting(about, "NAME=VALUE", "argument", True, home),
    }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def keyword(name: str) -> str:
    return "from_" if name == "from" else name.removeprefix("no_")


# These choose and change a checkpoint's keys. They are a function's `**keys`.
KEYS = {
    "select": Setting(
        "The weights to take, by the path that inspect shows.",
        "PATH",
        "key",
        other_helps={"inspect": "Look at one part only."},
    ),
    "rename": Setting(
        "Replace leading segments, or matches of re:PATTERN. The first match wins.",
        "OLD NEW",
        "pair",
        True,
    ),
    "exclude": Setting("Leave matching keys out.", "GLOB", "key", True),
    "recipe": Setting("Apply a recipe's steps, before --rename.", "FILE", "path"),
    "variant": Setting(
        "Read a folder's files of this variant, such as model.fp16.safetensors.", "fp16"
    ),
    "dequantize": Setting(
        "Compute plain weights from bitsandbytes, GPTQ, AWQ, compressed-tensors, MXFP4, FP8 or "
        "torch's quantized tensors.",
        home="convert",
    ),
    "fold": Setting(
        "Compute plain weights from weight or spectral norm, pruning, FP8 scales, or the LoRA "
        "layers of a whole PeftModel."
    ),
    "lora": Setting("Merge this LoRA adapter.", "PATH", "path", True),
    "lora_alpha": Setting(
        "The alpha of every LoRA, or of each --lora in turn.  "
        "[default: that in its adapter_config.json]",
        "X",
        "number",
        True,
    ),
    "lora_scale": Setting(
        "The strength of every LoRA, or of each --lora in turn.  [default: 1]", "X", "number", True
    ),
    "no_unwrap": Setting("Keep wrappers such as module. in the keys."),
    "allow": Setting("Turn the refusal with this code into a warning.", "CODE", "text", True),
    "no_verify": Setting("Skip CRC checks, for a file that was edited in place."),
}

SETTINGS = {
    **KEYS,
    # Targets, and repair
    **_spec(
        "model",
        "The model: file.py:callable, package.module:callable, a file.py with one module class, "
        "timm:NAME, hf:CLASS, or hf:FOLDER for the architecture in its config.json.",
    ),
    "like": Setting(
        "A checkpoint whose keys and shapes are the target.",
        "FILE",
        "path",
        other_helps={"convert": "With --adapter-format, the pipeline or model that it is for."},
    ),
    "auto": Setting("Take every step that has one reading and loses nothing."),
    "adapt": Setting("As --auto, and resize or replace layers for transfer learning."),
    "grid": Setting(
        "For --adapt, the file's and the model's grids of patches, such as 12x101:12x50.",
        "OLD:NEW",
    ),
    "salvage": Setting("Take the weights from a save that was cut short, if they are all sound."),
    "keep_container": Setting(
        "Keep the last input's other entries, and its spelling of the keys, for resuming.",
        other_helps={
            "fix": "Unwrap in place and keep all else, for resuming.",
            "validate": "With --update-bn, keep the file's other entries, for resuming.",
            "best": "Keep the other entries of the winner's last file, for resuming.",
        },
    ),
    "optimizer": Setting(
        "With --keep-container and --model: a function that builds the optimizer from the model, "
        "or an optimizer's class.",
        "SPEC",
        "spec",
    ),
    # Output
    "output": Setting(
        "Where to write.",
        "OUT",
        "path",
        other_helps={
            "fix": "Where to write.  [default: NAME.fixed.SUFFIX]",
            "convert": "The same as OUT.",
            "best": "Where to write the winner.  [default: nowhere]",
            "port": "Where to write.  [default: NAME.ported.SUFFIX, unless a recipe is saved]",
            "validate": "Where to write.  [default: NAME.bn.SUFFIX]",
        },
    ),
    "output_dir": Setting("Write each FILE there, under its own name.", "FOLDER", "path"),
    "save_recipe": Setting(
        "Write the steps and the advice as a recipe, for review.",
        "FILE",
        "path",
        home="diff",
        other_helps={"port": "Write the mapping, for other such files."},
    ),
    "dry_run": Setting("Say what would be done, and write nothing."),
    "force": Setting("Replace the output if it exists."),
    "dtype": Setting(
        f"Cast floating tensors: {', '.join(CAST_DTYPES)}.",
        "D",
        home="convert",
        other_helps={
            "validate": "Run the model in this dtype, such as float16.  [default: as it is built]",
            "compare": "Run A's model in this dtype, such as float16.  [default: as it is built]",
        },
        completions=CAST_DTYPES,
    ),
    "keep_dtype": Setting(
        "Spare matching keys the cast, such as '*norm*'.", "GLOB", "key", True, "convert"
    ),
    "config_from": Setting(
        "Take the config and tokenizer from here.  [default: from beside FILE]",
        "FOLDER",
        "path",
        home="convert",
    ),
    "adapter_format": Setting(
        "Write the LoRA in FILE in this spelling, for the base that --like names.",
        "peft|kohya",
        home="convert",
        completions=("peft", "kohya"),
    ),
    "max_shard_size": Setting("Write OUT as a folder of shards.", "SIZE", home="convert"),
    "weights": Setting("Each input's relative weight.", "1,1,2", home="average"),
    # Looking and comparing
    "depth": Setting(
        "Levels of modules to list, however many rows that takes.", "N", "count", home="inspect"
    ),
    "stats": Setting("Read the data: range, mean, NaN and Inf counts, CRCs.", home="inspect"),
    "select_b": Setting("The weights to take from B.", "PATH", "key", home="diff"),
    "no_values": Setting("Compare keys, shapes and dtypes only: would A load?", home="diff"),
    "rtol": Setting("Relative tolerance, of B's value.", "X", "number", home="diff"),
    "atol": Setting("Absolute tolerance.", "X", "number", home="diff"),
    "ignore_dtype": Setting("Let other dtypes pass, within --rtol and --atol.", home="diff"),
    # Running models
    **_spec("model_b", "B's model, if it is not A's.", "compare"),
    **_spec("from", "The old model, into which FILE loads.", "port"),
    **_spec(
        "data",
        "A callable that returns a DataLoader, a Dataset or any iterable of batches.",
        "validate",
    ),
    **_spec("bn_data", "Training data, from which new BatchNorm statistics come.", "validate"),
    **_spec("test_data", "Scores the winner and the last epoch, and never chooses.", "best"),
    "metric": Setting(
        "accuracy, loss, a function metric(output, batch) that gives a batch's mean, or a "
        "torchmetrics class or factory.",
        "accuracy|loss|SPEC",
        "spec",
        home="validate",
    ),
    "lower_is_better": Setting("For a metric that measures an error.", home="validate"),
    "batch_size": Setting("For a bare Dataset.  [default: 32]", "N", "count", home="validate"),
    "input_shape": Setting(
        "Run one random batch of this shape, instead of --data. It may have a name and a dtype "
        "too: input_ids=2,16:int64.",
        "2,3,224,224",
        is_repeated=True,
        home="validate",
    ),
    "input_dtype": Setting(
        "Its dtype, such as int64.  [default: the model's]", "D", home="validate"
    ),
    "prompt": Setting(
        "Run two language models on this text, each with its own tokenizer.",
        "TEXT",
        "key",
        home="compare",
    ),
    "forward": Setting(
        "A forward(model, batch) for unusual batches.", "SPEC", "spec", home="validate"
    ),
    "tolerance": Setting(
        "The largest gap that passes, as a share of the largest output.  "
        "[default: the models' measured rounding]",
        "X",
        "number",
        home="compare",
    ),
    "device": Setting(
        "auto, cpu or cuda:N.  [default: auto]",
        "DEVICE",
        home="validate",
        other_helps=dict.fromkeys(
            ("validate", "best"),
            "auto, all, or a list such as cuda:5,cuda:6 or cpu.  [default: auto]",
        ),
    ),
    "gpus": Setting("Use the N GPUs with the most free memory.", "N", "count", home="validate"),
    "batches": Setting("Read no more than N batches.", "N", "count", home="validate"),
    "min_accuracy": Setting(
        "Fail below this share of right predictions.", "0.95", "number", home="validate"
    ),
    "strict": Setting("Fail on any warning.", home="validate"),
    "no_agreement": Setting("Skip comparing each GPU's output with the CPU's.", home="validate"),
    "update_bn": Setting("Write the weights with new BatchNorm statistics.", home="validate"),
    "bn_method": Setting(
        "pooled weighs samples equally with dropout off; torch does as its update_bn does.  "
        "[default: pooled]",
        "pooled|torch",
        home="validate",
        completions=("pooled", "torch"),
    ),
    "data_parallel": Setting("Find what nn.DataParallel would break or lose.", home="validate"),
    "memory": Setting("Show the activation memory saved for backward.", home="validate"),
    "seed": Setting("Fixes all randomness.  [default: 0]", "N", "integer", home="validate"),
    # Showing a result
    "all": Setting(
        "List every change, not only one screen.",
        home="diff",
        other_helps={"best": "List every candidate, not only one screen."},
        in_python=".changes",
    ),
    "plot": Setting(
        "Also draw the result, as .png, .svg or .pdf.",
        "FILE",
        "path",
        home="diff",
        in_python="plot()",
    ),
    "json": Setting("Print one JSON object instead of text.", in_python="to_dict()"),
    "quiet": Setting("Print only errors; the exit code tells the rest.", in_python=".ok"),
}


def showing_options(operation: str) -> list[str]:
    """Those that only change how a command shows its result."""
    is_drawn = operation in ("inspect", "diff", "compare", "history", "best")
    return ["all"] * (operation in ("diff", "best")) + ["plot"] * is_drawn + ["json", "quiet"]


def name_for(parameter: str) -> str | None:
    """The option that a function's parameter stands for: `no_unwrap` for `unwrap`."""
    if parameter == "arguments":  # `identify` has just one SPEC
        return "model_arg"
    return next((n for n in (f"no_{parameter}", parameter.rstrip("_")) if n in SETTINGS), None)


class Option(NamedTuple):
    """One use of an option, such as `Option("rename", ("backbone", "encoder"))`."""

    name: str
    values: tuple[str, ...] = ()


def words(options: Iterable[Option]) -> list[str]:
    """The options as unquoted command-line words."""
    return [
        word
        for name, values in options
        for word in ("-o" if name == "output" else flag(name), *values)
    ]


def keyword_arguments(options: Iterable[Option]) -> list[str]:
    """The options as Python: `exclude=['head.*']`."""
    uses: dict[str, list[tuple[str, ...]]] = {}
    for name, values in options:
        uses.setdefault(name, []).append(values)
    return [
        SETTINGS[name].in_python or f"{keyword(name)}={_python_value(name, own)}"
        for name, own in uses.items()
    ]


def _python_value(name: str, uses: Sequence[tuple[str, ...]]) -> str:
    setting = SETTINGS[name]
    if not setting.metavar:
        return str(not name.startswith("no_"))
    if setting.kind == "pair":
        renames: dict[str, Any] = {}
        for old, new in uses:
            renames.setdefault(old, new)
        return repr(renames)
    texts = [values[0] for values in uses]
    if setting.kind == "argument":
        pairs = (text.partition("=") for text in texts)
        return "{" + ", ".join(f"{key!r}: {value}" for key, _, value in pairs) + "}"
    if setting.kind not in ("count", "integer", "number"):
        texts = list(map(repr, texts))
    return f"[{', '.join(texts)}]" if setting.is_repeated else texts[0]
