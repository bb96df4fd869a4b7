"""The files that go into a pipeline's folder with the weights of its models."""

import os
from collections.abc import Iterator, Mapping, Sequence

from ckpttool._base.notes import Note, withdrawn
from ckpttool._base.text import counted, listed
from ckpttool._io.checkpoint import Checkpoint
from ckpttool._io.folders.companions import Companions, Gathered, sort_files
from ckpttool._io.folders.names import PIPELINE_INDEX, PIPELINES
from ckpttool._io.folders.old_model import SETTINGS
from ckpttool._io.local import LocalPath
from ckpttool._io.location import Location


def pipeline_companions(pipeline: Checkpoint, models: Mapping[str, Companions]) -> Companions:
    """All that is copied: what goes with each of the `models`, the other components, the rest."""
    home, gathered = pipeline.beside.own_folders[0], Gathered(pipeline.beside)
    named = {*pipeline.members, *pipeline.without_weights}
    carried, left = (
        [path for path in paths if path.partition("/")[0] not in named]
        for paths in sort_files(home)
    )
    # A modular index names the repository that it came from, whose weights it would load.
    left += (name for name in PIPELINES[1:] if name in carried)
    gathered.take(home, [PIPELINE_INDEX, *(path for path in carried if path not in left)])
    for name in pipeline.without_weights:
        own = sort_files(place := home.child(name), takes_weights=True)
        usual = [path for path in place.listing() or () if path in SETTINGS]
        gathered.take(home, (f"{name}/{path}" for path in (*own.carried, *usual)))
        left += (f"{name}/{path}" for path in own.left)
    files, notes = gathered.files, list[Note]()
    for name, model in models.items():
        files |= {f"{name}/{path}": file for path, file in model.files.items()}
        own_notes = withdrawn(model.notes, "copied")
        notes += (note.about(name) if note.code == "config-changed" else note for note in own_notes)
    for path in list(_behind_links(home, sorted(named), list(files))):
        del files[path]
        left.append(path)
    notes.insert(0, Note("copied", f"copied {counted(len(files), 'file')} from {home.name}"))
    if left := [path for path in left if path not in files]:
        notes.append(Note("files-left", f"left behind in {home.name}: {listed(left, 100)}"))
    return Companions(files, notes=notes, components=models)


def _behind_links(home: Location, components: Sequence[str], paths: list[str]) -> Iterator[str]:
    """The files of no usual name in a component that is a link to some folder elsewhere.

    People link a shared `vae`, but a downloaded link could name any folder of the user's.
    """
    inside = os.path.join(os.path.realpath(home.name), "")
    for name in components if isinstance(home, LocalPath) else ():
        if not os.path.realpath(home.child(name).name).startswith(inside):
            own = (path for path in paths if path.startswith(f"{name}/"))
            yield from (path for path in own if os.path.basename(path) not in SETTINGS)
