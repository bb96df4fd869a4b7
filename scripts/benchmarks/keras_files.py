"""`inspect` and `convert` of Keras files of 1 GiB. As a script it makes them, with h5py."""

import sys
import zipfile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.measuring import Bench, Row

BARE, ZIPPED = "dense.weights.h5", "dense.keras"


def rows(bench: "Bench") -> list["Row"]:
    from benchmarks.measuring import foreign_rows

    bench.need(BARE, ZIPPED, maker="keras_files.py")
    names = {name: f"`{name.removeprefix('dense')}` of 1 GiB" for name in (BARE, ZIPPED)}
    return [row for name, what in names.items() for row in foreign_rows(bench, what, name)]


def bare() -> None:
    import h5py
    import numpy as np

    kernel = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    with h5py.File(BARE, "w") as file:
        file.create_group("vars")
        for number in range(256):
            own = file.create_group(f"layers/dense{f'_{number}' * bool(number)}/vars")
            own["0"], own["1"] = kernel + number, kernel[number]


def zipped() -> None:
    with zipfile.ZipFile(ZIPPED, "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(BARE, "model.weights.h5")


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        {BARE: bare, ZIPPED: zipped}[wanted]()
