"""A model's folder, of which one weights file, one index or one folder within is read."""

import contextlib
import re
from collections.abc import Sequence

from ckpttool._base.errors import CheckpointError, damaged
from ckpttool._base.hints import Words, command, phrase
from ckpttool._base.notes import Note
from ckpttool._base.text import listed, naturally, shell_word
from ckpttool._io import accounting, registry, suffixes
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders import names as rules
from ckpttool._io.folders.beside import ADAPTER_CONFIG, CONFIG
from ckpttool._io.folders.names import module_folders, prefix_of, weights_files
from ckpttool._io.folders.variants import choosing, only_variants, variants_in
from ckpttool._io.location import SHARD_NAME, Location, check_inside
from ckpttool._io.ranks.deepspeed import latest_tag
from ckpttool._io.registry import Format, Source


def _read(folder: Source) -> Checkpoint:
    assert folder.location and folder.beside
    place, names = folder.location, folder.listing or ()
    parts = weights_files(folder.beside, place, folder.variant) if rules.MODULES in names else {}
    main, *others = parts or [""]
    checkpoint = _take(folder, main) if main else _read_own(folder, place, names)
    for path in others:
        part = _take(folder, f"{path}/{parts[path]}")
        if not isinstance(part.root, dict) or not isinstance(checkpoint.root, dict):
            raise damaged(place.name, "the weights of one of its modules are no state dict")
        prefix = prefix_of(path)
        checkpoint.root.update((f"{prefix}{key}", value) for key, value in part.root.items())
        checkpoint.notes += part.notes
    checkpoint.variants.update(variants_in([*names, *parts.values()]))
    return checkpoint


def _variant_to_read(folder: Source, place: Location, names: Sequence[str]) -> str | None:
    """The variant that was asked for, if it is here; or the only one of a library's model."""
    variants = variants_in(names)
    if folder.variant in variants:
        return folder.variant
    own = {name for files in variants.values() for name in files.values()}
    if not own or not own.issuperset(rules.whole_files(names)):
        return None
    assert folder.beside
    if not {"model_type", "_class_name"} & folder.beside.settings_in(place, CONFIG).keys():
        return None  # `model.best.safetensors` is then a name like any other
    if len(variants) > 1:
        raise only_variants(place.name, variants, variants)
    return next(iter(variants))


def _read_variant(
    folder: Source, place: Location, names: Sequence[str], variant: str
) -> Checkpoint:
    assert folder.beside
    config = folder.beside.settings_in(place, CONFIG if CONFIG in names else ADAPTER_CONFIG)
    if not (name := rules.variant_file(variants_in(names)[variant], config)):
        message = f"{place.name} holds shards of the variant {variant}, but no index for them"
        raise CheckpointError(message, code="bad-index", hint="download or copy the whole folder")
    checkpoint, folder.has_library_config = _take(folder, name), bool(config)
    note = Note("variant-chosen", f"read {name} from {folder.name}")
    if variant != folder.variant:
        message = f"{note.message}, which has its weights only as that variant"
        note = Note(note.code, message, phrase("{} asks for it", choosing([variant])))
    checkpoint.notes.append(note)
    return checkpoint


def _files_to_read(folder: Source, place: Location, names: Sequence[str]) -> list[str]:
    """The file to read, then the other weights files. A library's config decides as it would."""
    assert folder.beside
    found, configs = rules.whole_files(names), {CONFIG, ADAPTER_CONFIG} & set(names)
    has_both = len(configs) == 2 and len({name.startswith("adapter_") for name in found}) == 2
    if has_both or not (configs and (found[1:] or not found)):
        return rules.evident_files(names)
    for name in sorted(configs):
        if chosen := rules.library_file(names, folder.beside.settings_in(place, name)):
            check_inside(place.child(name).name, chosen)
            folder.has_library_config = True
            return [chosen, *(other for other in found if other != chosen)]
    return rules.evident_files(names)


def _read_own(folder: Source, place: Location, names: Sequence[str]) -> Checkpoint:
    if variant := _variant_to_read(folder, place, names):
        return _read_variant(folder, place, names, variant)
    if not (files := _files_to_read(folder, place, names)):
        return _read_further_in(folder, place, names)
    checkpoint = _take(folder, files[0])
    is_usual = files[0] in rules.USUAL_NAMES or re.search(rules.ANY_INDEX, files[0])
    folder.is_a_guess = not (is_usual or folder.has_library_config)
    start = f"read {files[0]} from {folder.name}, which also holds"
    if others := files[1:]:
        message = f"{start} {listed(others)}"
        checkpoint.notes.append(Note("folder-choice", message, "pass a file to read that one"))
    with contextlib.suppress(CheckpointError):  # it may have been deleted, to save room
        if tag := latest_tag(folder):
            hint = f"for their float32 master weights, pass {shell_word(place.child(tag).name)}"
            checkpoint.notes.append(Note("folder-choice", f"{start} DeepSpeed's files", hint))
    return checkpoint


def _take(folder: Source, name: str) -> Checkpoint:
    checkpoint = accounting.read(folder.inner(name))
    folder.taken.update((name.partition("/")[0], *checkpoint.shards))
    return checkpoint


def _read_further_in(folder: Source, place: Location, names: Sequence[str]) -> Checkpoint:
    if tag := latest_tag(folder):
        return _take(folder, tag)
    if found := rules.whole_files(names):
        usual = [name for name in rules.USUAL_NAMES if name in found]
        raise _several(place, "weights files", found, (usual or found)[0])
    if rules.KERAS_WEIGHTS in names and CONFIG in names:
        return _take(folder, rules.KERAS_WEIGHTS)
    if rules.has_shards(names):
        raise CheckpointError(
            f"{place.name} holds shards, but no index (*{rules.INDEX_SUFFIX} or .metadata)",
            code="bad-index",
            hint="copy the whole folder, hidden files too; a save that was cut short has no index",
        )
    if rules.is_hub_cache(names) and (commits := place.child("snapshots").listing()):
        snapshot = shell_word(place.child("snapshots").child(commits[0]).name)
        message = f"{place.name} is a repository in Hugging Face's cache, not a model's folder"
        hint = f"pass one of its snapshots, such as {snapshot}"
        raise CheckpointError(message, code="no-weights", hint=hint)
    inner = sorted((name for name in names if _is_checkpoint(place, name)), key=naturally)
    if len(inner) > 1:
        raise _several(place, "checkpoints", inner, inner[-1])
    if not inner:
        from ckpttool._io.foreign.flax_file import refuse_orbax

        refuse_orbax(place, names)
        others = (place.child(name).name for name in names if name.endswith(suffixes.FOREIGN))
        hint = next(
            (f"pass another framework's file itself, as {shell_word(one)}" for one in others),
            "pass the checkpoint file, or the folder that directly holds it",
        )
        message = f"{place.name} holds no weights file, shard index or distributed checkpoint"
        raise CheckpointError(message, code="no-weights", hint=hint)
    checkpoint, folder.is_a_guess = _take(folder, inner[0]), True
    message = f"read {inner[0]}, the only checkpoint in {place.name}"
    checkpoint.notes.append(Note("folder-choice", message))
    return checkpoint


def checkpoints_of_run(folder: Source) -> list[Location]:
    """The checkpoints in a run's folder, or in its only such subfolder. Empty for a lone one."""
    place, names = folder.location, folder.listing
    if not place or names is None or registry.format_of(folder) != FORMAT.name:
        return []
    inner = [name for name in names if _is_checkpoint(place, name)]
    if rules.MODULES in names and folder.beside:
        modules = module_folders(folder.beside, place)
        inner = [name for name in inner if name not in modules]
    files = [name for name in names if name not in inner and _is_of_run(place, name)]
    if inner and not inner[1:] and not files:  # as Lightning's `checkpoints`
        return checkpoints_of_run(folder.inner(inner[0]))
    evident = rules.evident_files(names)
    if evident and (evident[0] in rules.USUAL_NAMES or re.search(rules.ANY_INDEX, evident[0])):
        files = []
    if len(inner) > len(files) or not files[1:]:
        files = [*inner, *files] if inner[1:] else []
    return list(map(place.child, files))


def _is_of_run(folder: Location, name: str) -> bool:
    """Whether a file is a checkpoint or should have been one, as an empty file or a dead link."""
    if rules.whole_files([name]):
        return True
    if re.search(f"{rules.NO_WEIGHTS}|^({rules.TRAINING_STATE})|{SHARD_NAME}", name):
        return False
    place = folder.child(name)
    try:
        if place.listing() is not None:
            return False
        with contextlib.closing(place.open()) as file:
            return not file.nbytes or accounting.holds_weights(place, of_any_format=False)
    except FileNotFoundError:
        return True
    except CheckpointError:  # a pipe, or lost+found
        return False


def _is_checkpoint(place: Location, name: str) -> bool:
    if name.startswith(".") or re.match(rules.TRAINING_STATE, name):
        return False
    try:
        names = place.child(name).listing() or ()
    except CheckpointError:  # such as lost+found
        return False
    return rules.holds_a_checkpoint(names)


def _several(place: Location, what: str, found: Sequence[str], example: str) -> CheckpointError:
    hint: Words = f"pass one of them, such as {shell_word(place.child(example).name)}"
    if found[2:]:
        hint += phrase("; `{}` reads them all", command("history", place.name))
    if any(re.search(rules.RANK, name) for name in found):
        hint = (
            "they are named like ranks, but do not record how the model was cut, so each may hold "
            "only a part; gather it with the trainer's own code, unless every rank had all of it"
        )
    message = f"{place.name} holds {len(found)} {what}: {listed(found, 8)}"
    return CheckpointError(message, code="ambiguous-folder", hint=hint)


FORMAT = Format("folder", "model folder", lambda source: source.listing is not None, _read)
