"""Bounds on what a file may ask of us, set well above real files. See docs/safety.md."""

from ckpttool._base.errors import CheckpointError

MIB = 1 << 20
GIB = 1 << 30

PICKLE_BYTES = 512 * MIB  # tensor data does not count
HUGE_PICKLE_OPCODE_BYTES = 4 * MIB  # what a larger pickle may hold besides its long values
PICKLE_STACK = 2_000_000  # objects waiting for their container
HEADER_BYTES = 100_000_000  # safetensors' own bound; also for a shard index
DIRECTORY_BYTES = 160 * MIB  # a ZIP's central directory
TENSORS = 1_000_000
SETTINGS = 10_000  # in a GGUF file's header, where a list counts as one
NESTING = 200  # containers in containers, and segments in a key
NESTED_CHECKPOINTS = 32  # kept as bytes inside another, at any depth
SAVES = 1000  # appended one after another to one file
ARCHIVE_DEPTH = 6  # archives in archives; a .tar.gz is two
ARCHIVE_MEMBERS = 100_000
ARCHIVE_CHECKPOINTS = 256  # members that are read at once
DIMENSIONS = 64  # torch's own bound for most operations
INFLATION_RATIO = 200
FREE_INFLATION_BYTES = GIB  # all-zero tensors deflate 1000-fold, so small totals are exempt
FREE_PICKLE_INFLATION_BYTES = 4 * MIB
EXPANSION_BYTES = GIB  # what overlapping views may add to the size of their storage
UNSIZED_REPLY_BYTES = 4 * GIB  # of a download whose server states no length
CARRIED_FILES = 10_000  # that go into a model's folder beside the weights
RECIPE_BYTES = 4 * MIB
RECIPE_STEPS = 10_000
RECIPE_NAME = 4096  # characters in a recipe's name, and in a key that it makes
RECIPE_DEPTH = 12  # transforms of one tensor
RECIPE_READS = 1 << 14  # stored tensors behind one new one


def exceeded(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is past a safety limit: {what}",
        code="limit",
        hint="real checkpoints stay far below it, so the file is damaged or hostile; "
        "docs/safety.md lists the limits",
    )


def pickle_too_large(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is past a safety limit: its pickle has too many small objects for its size",
        code="limit",
        hint="if the file is yours, load it with torch and save the weights on their own; "
        "docs/safety.md lists the limits",
    )


def check_tensor_count(name: str, count: int) -> None:
    if count > TENSORS:
        raise exceeded(name, f"it holds more than {TENSORS:,} tensors")


def check_nesting(name: str, depth: int) -> None:
    if depth > NESTING:
        raise exceeded(name, f"it nests more than {NESTING} levels deep")
