"""Every dtype that torch can save, and its name in each format."""

from dataclasses import dataclass
from typing import Literal

# `opaque` elements can be moved and compared as bytes, but have no arithmetic.
Kind = Literal["float", "complex", "int", "bool", "opaque"]


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # as in `torch.<name>`; numpy agrees wherever it has the type
    itemsize: int  # bytes
    kind: Kind
    storage_class: str | None = None  # None is saved over an untyped storage
    safetensors: str | None = None  # None cannot be held by that format

    @property
    def is_float8(self) -> bool:
        return self.kind == "float" and self.itemsize == 1

    @property
    def component_size(self) -> int:
        """The bytes that byte order applies to: half of a complex number."""
        return self.itemsize // 2 if self.kind == "complex" else self.itemsize


_ALL = (
    DType("float64", 8, "float", "DoubleStorage", "F64"),
    DType("float32", 4, "float", "FloatStorage", "F32"),
    DType("float16", 2, "float", "HalfStorage", "F16"),
    DType("bfloat16", 2, "float", "BFloat16Storage", "BF16"),
    DType("float8_e4m3fn", 1, "float", None, "F8_E4M3"),
    DType("float8_e4m3fnuz", 1, "float", None, "F8_E4M3FNUZ"),
    DType("float8_e5m2", 1, "float", None, "F8_E5M2"),
    DType("float8_e5m2fnuz", 1, "float", None, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, "float", None, "F8_E8M0"),
    DType("float4_e2m1fn_x2", 1, "opaque", None, "F4"),
    DType("complex128", 16, "complex", "ComplexDoubleStorage"),
    DType("complex64", 8, "complex", "ComplexFloatStorage", "C64"),
    DType("complex32", 4, "complex"),
    DType("int64", 8, "int", "LongStorage", "I64"),
    DType("int32", 4, "int", "IntStorage", "I32"),
    DType("int16", 2, "int", "ShortStorage", "I16"),
    DType("int8", 1, "int", "CharStorage", "I8"),
    DType("uint64", 8, "int", None, "U64"),
    DType("uint32", 4, "int", None, "U32"),
    DType("uint16", 2, "int", None, "U16"),
    DType("uint8", 1, "int", "ByteStorage", "U8"),
    DType("bool", 1, "bool", "BoolStorage", "BOOL"),
    DType("qint32", 4, "opaque", "QInt32Storage"),
    DType("qint8", 1, "opaque", "QInt8Storage"),
    DType("quint8", 1, "opaque", "QUInt8Storage"),
    DType("quint4x2", 1, "opaque", "QUInt4x2Storage"),
    DType("quint2x4", 1, "opaque", "QUInt2x4Storage"),
    DType("bits16", 2, "opaque"),
    DType("bits8", 1, "opaque"),
    DType("bits1x8", 1, "opaque"),
    DType("bits2x4", 1, "opaque"),
    DType("bits4x2", 1, "opaque"),
)

BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_STORAGE_CLASS = {dtype.storage_class: dtype for dtype in _ALL if dtype.storage_class}
BY_SAFETENSORS_NAME = {dtype.safetensors: dtype for dtype in _ALL if dtype.safetensors}

UINT8 = BY_NAME["uint8"]
INT64 = BY_NAME["int64"]
FLOAT32 = BY_NAME["float32"]
FLOAT64 = BY_NAME["float64"]

# Quantized types that pack several elements into each byte.
ELEMENTS_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}


def of_numpy_code(code: str) -> DType | None:
    """The dtype that NumPy spells as `f4` or `b1`, if torch has it."""
    kind = {"f": "float", "i": "int", "u": "uint", "c": "complex"}.get(code[:1])
    if kind and code[1:] in ("1", "2", "4", "8", "16") and code != "c4":
        return BY_NAME.get(f"{kind}{8 * int(code[1:])}")
    return BY_NAME["bool"] if code == "b1" else None
