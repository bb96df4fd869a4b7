"""The files that go into a model's folder with the weights: its config, tokenizer and the rest."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool._base import limits
from ckpttool._base.errors import CheckpointError
from ckpttool._base.hints import option, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import decoded, listed
from ckpttool._io import accounting, json_text, suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import config, own_code
from ckpttool._io.folders import names as rules
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG, Beside
from ckpttool._io.folders.config import new_ids, with_ids
from ckpttool._io.folders.names import MODULES, USUAL_NAMES, module_folders, weights_files
from ckpttool._io.folders.variants import variants_in
from ckpttool._io.local import LocalPath
from ckpttool._io.location import SHARD_NAME, Location
from ckpttool._io.opening import open_path
from ckpttool._tensor.storage import MemoryStorage, Storage

_WEIGHTS = (
    rf"{rules.OTHER_WEIGHTS}|{SHARD_NAME}|\.safetensors$|{rules.ANY_INDEX}"
    r"|^(diffusion_)?(pytorch|adapter)_model"
)
_SECRETS = (
    r"^\.|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx|ppk)$|^(kaggle|service.account).*json$"
    r"|(?i:(^|[-_.])(token|api.?key|password|secret|credential)(\.txt)?$)"
    r"|(?i:^(client.)?(secret|credential|password)s?\b|^token\.)"
)
# What may be a secret; and a run's state, logs and results.
_NOT_THE_MODELS = (
    rf"{_SECRETS}|^({rules.TRAINING_STATE}).*{suffixes.any_of(suffixes.OF_TRAINING_STATE)}$"
    rf"|^({rules.TRAINING_STATE})(_[0-9]+)?$|^{rules.DEEPSPEED_FILE}$"
    rf"|tfevents|{suffixes.any_of(suffixes.LOGS)}$|^(trainer_(state|log)|fsdp_config)\.json"
    r"|^(all|train|eval|predict)_results\.json$|^(checkpoint-|global_step)[0-9]+$"
    rf"|^({rules.LATEST}|zero_to_fp32\.py|__pycache__|runs|logs|wandb|mlruns|lightning_logs)$"
)
_DEEPEST = 8


class Sorted(NamedTuple):
    """Paths within a folder."""

    carried: list[str]
    left: list[str]  # a folder stands for all that is in it


def sort_files(
    folder: Location, modules: Collection[str] = (), within: str = "", takes_weights: bool = False
) -> Sorted:
    """Sort a folder's files into those that go with the model and those that stay behind.

    Weights, secrets and a trainer's own files stay. So does a subfolder with weights, which is
    another model, unless it is one of the `modules`. A processor's folder `takes_weights` along.
    """
    found, place = Sorted([], []), folder.child(within) if within else folder
    for name in place.listing() or ():
        path, child = f"{within}/{name}".lstrip("/"), place.child(name)
        try:
            stays = bool(re.search(_NOT_THE_MODELS, name)) or _leads_away(folder, path)
            inside = None if stays else child.listing()
        except CheckpointError:  # such as lost+found
            stays, inside = True, None
        if stays or inside is None:
            stays = stays or (not takes_weights and _is_weights(child))
            (found.left if stays else found.carried).append(path)
        elif path.count("/") >= _DEEPEST or (
            not takes_weights and path not in modules and _is_a_model(inside)
        ):
            found.left.append(f"{path}/")
        else:
            below = sort_files(folder, modules, path, takes_weights)
            for paths, inner in zip(found, below, strict=True):
                paths += inner
        if len(found.carried) > limits.CARRIED_FILES:
            message = f"{folder.name} has over {limits.CARRIED_FILES:,} files beside its weights"
            hint = "move what is not the model's, such as a data set, out of it"
            raise CheckpointError(message, code="limit", hint=hint)
    return found


def _is_weights(place: Location) -> bool:
    """Whether a file is weights. A `.bin` is opened to see, as it may be a tokenizer's."""
    name = place.basename
    is_in_doubt = name.endswith(suffixes.WEIGHTS)
    return bool(re.search(_WEIGHTS, name)) or (is_in_doubt and accounting.holds_weights(place))


def _is_a_model(names: Collection[str]) -> bool:
    pattern = rf"{_WEIGHTS}|{suffixes.any_of(suffixes.OF_A_MODEL)}$|^{rules.DEEPSPEED_FILE}$"
    return any(re.search(pattern, name) for name in names)


def _leads_away(folder: Location, path: str) -> bool:
    """Whether a path is unsafe to copy: a downloaded link could name any file of the user's.

    A link is safe if it stays in the folder, leads into the `blobs` of the Hub's cache, or leads
    to the same path beside the real weights, as `cp -rs` makes it.
    """
    if not isinstance(place := folder.child(path), LocalPath):
        return False
    if not os.path.islink(place.name):
        return not (os.path.isfile(place.name) or os.path.isdir(place.name))
    target, home = os.path.realpath(place.name), os.path.realpath(folder.name)
    is_blob = os.path.basename(os.path.dirname(target)) == "blobs"
    weights = (os.path.realpath(folder.child(name).name) for name in rules.USUAL_NAMES)
    is_twin = any(target == os.path.join(os.path.dirname(one), path) for one in weights)
    is_inside = target.startswith(os.path.join(home, ""))
    return not (os.path.isfile(target) and (is_blob or is_twin or is_inside))


# These all come from one folder, so that no two tokenizers are mixed. They are also what is asked
# for where the folder is not known to be the model's own, or cannot be listed.
TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "normalizer.json", "tekken.json",
    "tokenizer.model", "tiktoken.model", "qwen.tiktoken", "spiece.model", "spm.model",
    "sentencepiece.bpe.model", "source.spm", "target.spm", "entity_vocab.json",
    "sentencepiece.model", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "dict.txt",
    "byte_maps.json", "emoji.json", "prophetnet.tokenizer", "word_shape.json",
    "word_pronunciation.json", "spm_char.model",
)  # fmt: skip
TEMPLATES = ("chat_template.jinja", "chat_template.json")
MORE_TEMPLATES = "additional_chat_templates"
GENERATION = "generation_config.json"
SETTINGS = (
    GENERATION, "preprocessor_config.json", "processor_config.json",
    "video_preprocessor_config.json",
)  # fmt: skip
QUANTIZERS = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quantization_config.json",
)
OF_MODULES = (MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class SavedWeights(NamedTuple):
    """The weights that lie with a config, which it describes. Their data may not be readable."""

    entries: Mapping[str, Any] = {}
    is_source: bool = False


class Companions(NamedTuple):
    files: Mapping[str, Storage] = {}  # by path
    stem: str = "model"  # of the weights' own files, after their subfolder if they have one
    notes: Sequence[Note] = ()
    config: Mapping[str, Any] | None = None  # as it is written
    config_folder: Location | None = None  # from which that comes
    saved: SavedWeights = SavedWeights()
    parts: Sequence[str] = ()  # the subfolders of the modules that have weights of their own
    # Of a pipeline: each model's own, by its subfolder. Their files are among `files` too.
    components: Mapping[str, "Companions"] = {}
    header: Mapping[str, str] = {}  # of such a model's safetensors files

    @property
    def takes_shards(self) -> bool:
        """Whether the folder's library can open shards, which peft and timm cannot."""
        return self.stem != "adapter_model" and not config.is_timms(self.config or {})


def companions_of(
    source: Checkpoint, entries: Mapping[str, Any], *, is_adapter: bool
) -> Companions:
    """The files to copy from beside the source, with the config updated to suit `entries`."""
    beside, name = source.beside, ADAPTER_CONFIG if is_adapter else CONFIG
    home, settings, gathered = beside.folder_with(name), beside.settings(name), Gathered(beside)
    gathered.take(home, [name])
    saved, changes = SavedWeights(), list[str]()
    if settings is None:
        gathered.notes.append(_no_config(source.name, name))
    elif home and not is_adapter:
        saved = _saved_with(home, settings, source)
        settings, changes = config.made_true(settings, entries, *saved, task=_task_of(source))
        if _reads_a_variant(home, source):  # the plain file gave the dtype, but may have other keys
            saved = _itself(source)
    has_new_words = any(change.startswith("vocab_size") for change in changes)
    ids = _take_tokenizer(gathered, source, home, prefers_given=not has_new_words)
    if settings and not is_adapter:
        changes += config.set_ids(settings, ids, entries)
        gathered.rewrite(CONFIG, settings, changes)
    _take_code(gathered)
    spared = {CONFIG, ADAPTER_CONFIG, *TOKENIZER, *TEMPLATES, MORE_TEMPLATES}
    if any(change.startswith("quantization_config") for change in changes):
        spared.update(QUANTIZERS)
    within, parts = _take_the_rest(gathered, source, home, spared, is_adapter=is_adapter)
    stem = "adapter_model" if is_adapter else _stem_for(settings or {})
    notes = [*gathered.copied_notes(), *gathered.notes]
    return Companions(gathered.files, within + stem, notes, settings, home, saved, parts)


def _stem_for(settings: Mapping[str, Any]) -> str:
    """The name under which the config's library looks for weights."""
    is_diffusers = "_diffusers_version" in settings or (
        "_class_name" in settings and "model_type" not in settings
    )
    return "diffusion_pytorch_model" if is_diffusers else "model"


class Gathered:
    """The files that were collected so far. If several have one path, the first is kept."""

    def __init__(self, beside: Beside) -> None:
        self.beside = beside
        self.files: dict[str, Storage] = {}
        self.places: dict[str, Location] = {}  # the folder from which each comes
        self.notes: list[Note] = []

    def take(self, folder: Location | None, paths: Iterable[str]) -> None:
        for path in paths:
            if folder and path not in self.files and (file := self.beside.open_in(folder, path)):
                self.files[path], self.places[path] = _without_mark(file, path), folder

    def rewrite(self, name: str, settings: Mapping[str, Any], changes: Sequence[str]) -> None:
        if changes:
            self.files[name] = MemoryStorage(json.dumps(settings, indent=2).encode() + b"\n")
            self.notes.append(Note("config-changed", f"in {name}, {listed(changes, 8)}"))

    def move_into(self, within: str) -> None:
        self.files = {within + path: file for path, file in self.files.items()}
        self.places = {within + path: place for path, place in self.places.items()}

    def copied_notes(self) -> list[Note]:
        by_folder: dict[str, list[str]] = {}
        for path, place in self.places.items():
            by_folder.setdefault(place.name, []).append(path)
        return [
            Note("copied", f"copied {listed(own, 8)} from {at}") for at, own in by_folder.items()
        ]


def _without_mark(file: Storage, path: str) -> Storage:
    """The file, but JSON without its byte-order mark, which transformers cannot read."""
    if path.endswith(".json") and bytes(file.read(0, min(file.nbytes, 3))).startswith(_MARKS):
        with contextlib.suppress(UnicodeError):
            return MemoryStorage(decoded(file.read_all()).encode())
    return file


def _itself(source: Checkpoint) -> SavedWeights:
    return SavedWeights(source.root if isinstance(source.root, dict) else {}, is_source=True)


def _reads_a_variant(folder: Location, source: Checkpoint) -> bool:
    variants = variants_in(folder.listing() or ()) if source.variants else {}
    paths = {folder.child(name).name for files in variants.values() for name in files.values()}
    return any(file.name in paths for file in source.files)


def _saved_with(folder: Location, settings: Mapping[str, Any], source: Checkpoint) -> SavedWeights:
    own = [str(settings.get("transformers_weights") or ""), *USUAL_NAMES]
    places = [folder.child(name) for name in own if name and not name.startswith("adapter")]
    opened, identities = {f.name for f in source.files}, {f.identity for f in source.files}
    if any(place.name in opened for place in places):
        return _itself(source)
    for place in () if folder.is_distant else places:  # no download for a look
        with contextlib.suppress(CheckpointError, FileNotFoundError), open_path(place) as saved:
            if any(file.identity in identities for file in saved.files):
                return _itself(source)
            return SavedWeights(saved.root if isinstance(saved.root, dict) else {})
    return SavedWeights()


def _take_tokenizer(
    gathered: Gathered, source: Checkpoint, home: Location | None, *, prefers_given: bool
) -> dict[str, int]:
    """Take the tokenizer, templates and settings. Returns the token ids that are not `home`'s."""
    beside = source.beside
    own, given = beside.own_folders, [beside.given] if beside.given else []
    # An adapter's tokenizer is the one that it was trained with, and may have more tokens.
    trained = [f for one in reversed(source.adapters.values()) for f in one.beside.own_folders]
    folders = [*given, *trained, *own] if prefers_given else [*trained, *own, *given]
    tokenizer = next((folder for folder in folders if folder.has_any(TOKENIZER)), None)
    if tokenizer:
        more = tokenizer.child(MORE_TEMPLATES).listing() or ()
        more = [f"{MORE_TEMPLATES}/{one}" for one in more if one.endswith(".jinja")]
        gathered.take(tokenizer, [*TOKENIZER, *TEMPLATES, *more])
    else:
        gathered.take(beside.folder_with(*TEMPLATES), TEMPLATES)
    for name in SETTINGS:
        gathered.take(
            next((f for f in [*trained, *given, *own] if f.has_any([name])), None), [name]
        )
    if not (tokenizer and home) or tokenizer.name == home.name:
        return {}
    ids = new_ids(beside, tokenizer, home)
    if before := beside.settings_in(gathered.places.get(GENERATION), GENERATION):
        after = with_ids(before, ids)
        changes = [f"{k} is now {json.dumps(v)}" for k, v in after.items() if before.get(k) != v]
        gathered.rewrite(GENERATION, after, changes)
    return ids


def _take_code(gathered: Gathered) -> None:
    beside, modules = gathered.beside, list[str]()
    for name in own_code.NAMING_CODE:
        with contextlib.suppress(KeyError, CheckpointError):  # it is copied as it is
            settings = json_text.read_object(gathered.files[name], name, "text")
            modules += own_code.named_modules(settings)
    folders = {one.name: one for one in [*gathered.places.values(), *beside.own_folders]}
    for folder in folders.values():
        wanted = [one for one in modules if one not in gathered.files]
        gathered.take(folder, own_code.with_imports(beside, folder, wanted))
    if absent := [one for one in dict.fromkeys(modules) if one not in gathered.files]:
        message = f"the config names the model's own code, but no {listed(absent)} is beside it"
        hint = "copy it from the base model's folder"
        gathered.notes.append(Note("code-not-copied", message, hint))


def _take_the_rest(
    gathered: Gathered,
    source: Checkpoint,
    home: Location | None,
    spared: set[str],
    *,
    is_adapter: bool,
) -> tuple[str, list[str]]:
    """Take every other file of the model's own folders, and add a note on what stays behind.

    Returns the subfolder of the main weights, and those of the other modules that have some.
    """
    beside = source.beside
    root = None if is_adapter else beside.folder_with(MODULES)
    root = root if root and _is_its_own(root, source) else None
    modules = module_folders(beside, root) if root else []
    main, *parts = (weights_files(beside, root) if root else None) or [""]
    within = f"{main}/" * bool(main)
    gathered.move_into(within)
    if not is_adapter and (trained := _trained_modules(source)):
        spared = spared | {module.split("/")[0] for module in modules if module != main}
        parts = _take_modules(gathered, trained, main)
    own = (folder for folder in beside.own_folders if folder.has_any([CONFIG, ADAPTER_CONFIG]))
    folders = [root] if main else [home, *own]
    read = {file.name for file in source.files}
    for folder in {one.name: one for one in folders if one and _is_its_own(one, source)}.values():
        carried, left = sort_files(folder, modules)
        paths = [path for path in carried if folder.child(path).name not in read]
        gathered.take(
            folder, (p for p in paths if p.removeprefix(within).split("/")[0] not in spared)
        )
        untaken = (path for path in (*left, *paths) if path not in gathered.files)
        if left := [path for path in untaken if folder.child(path).name not in read]:
            message = f"left behind in {folder.name}: {listed(left, 100)}"
            gathered.notes.append(Note("files-left", message))
    return within, parts


def _trained_modules(source: Checkpoint) -> Location | None:
    """The folder of the last adapter that sentence-transformers saved with its modules."""
    besides = (one.beside for one in reversed(source.adapters.values()))
    return next(filter(None, (beside.folder_with(MODULES) for beside in besides)), None)


def _take_modules(gathered: Gathered, adapter: Location, main: str) -> list[str]:
    """Take its pooling, prompts and other modules. Returns the subfolders that have weights."""
    modules = module_folders(gathered.beside, adapter)
    first, *parts = weights_files(gathered.beside, adapter) or [""]
    if first != main:
        message = f"{adapter.name} and its base keep their first module in different subfolders"
        hint = "save the base again with the sentence-transformers that saved the adapter"
        gathered.notes.append(Note("other-keys", message, hint))
    others = tuple(f"{module}/" for module in modules if module != first)
    carried = sort_files(adapter, modules).carried
    gathered.take(adapter, (p for p in carried if p in OF_MODULES or p.startswith(others)))
    return parts


def _is_its_own(folder: Location, source: Checkpoint) -> bool:
    """Whether all of a folder is the model's. A file that was named alone may lie anywhere."""
    beside = source.beside
    if beside.is_folder or folder is beside.given:
        return True
    return not folder.is_distant and beside.file_name in USUAL_NAMES


def _task_of(source: Checkpoint) -> Any:
    """What the last adapter was trained for, by its config."""
    last = [*source.adapters.values()][-1:] or [source]
    return (last[0].beside.settings_if_sound(ADAPTER_CONFIG) or {}).get("task_type")


def _no_config(source: str, name: str) -> Note:
    message = f"no {name} is beside {source}, and from_pretrained needs one"
    hint = phrase("{} takes that of the base model", option("config_from", "FOLDER"))
    return Note("no-config", message, hint if name == CONFIG else "copy it from the adapter")
