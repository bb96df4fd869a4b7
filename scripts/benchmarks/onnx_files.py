"""`inspect` and `convert` of ONNX with 1 GiB of external data. As a script it makes one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.measuring import Bench, Row

MODEL, DATA = "dense.onnx", "dense.onnx.data"


def rows(bench: "Bench") -> list["Row"]:
    from benchmarks.measuring import foreign_rows

    bench.need(MODEL, maker="onnx_files.py")
    return foreign_rows(bench, "ONNX with 1 GiB of external data", MODEL, copied=DATA)


def write() -> None:
    import numpy as np
    import onnx

    matrix = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    tensors = [onnx.numpy_helper.from_array(matrix + n, f"fc{n}.weight") for n in range(256)]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "dense", [], [], tensors))
    onnx.save(model, MODEL, save_as_external_data=True, location=DATA)


if __name__ == "__main__":
    write()
