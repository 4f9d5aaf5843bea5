"""The dtypes of the safetensors format."""

import math
from dataclasses import dataclass

from tensorferry._buffers import Spec


@dataclass(frozen=True, slots=True)
class ElementType:
    code: str
    bits: int
    name: str | None  # In torch, NumPy and ml_dtypes, where any has it.

    def spec(self, shape: tuple[int, ...], torch: bool) -> Spec | None:
        """None if no array can hold such a tensor as it is stored."""
        if self.name is None:
            return None
        if self.bits == 4:  # torch counts a pair as one element.
            if not shape or shape[-1] % 2:
                return None
            shape = (*shape[:-1], shape[-1] // 2)
        return Spec(shape, self.name, math.ceil(self.bits / 8), torch)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], 2 * math.prod(shape[-1:])) if self.bits == 4 else shape


# Saving goes from the last of these to the first. That aligns every tensor, and gives the very
# bytes that the safetensors library writes.
ALL = (
    ElementType("BOOL", 8, "bool"),
    ElementType("F4", 4, "float4_e2m1fn_x2"),
    ElementType("F6_E2M3", 6, None),
    ElementType("F6_E3M2", 6, None),
    ElementType("U8", 8, "uint8"),
    ElementType("I8", 8, "int8"),
    ElementType("F8_E5M2", 8, "float8_e5m2"),
    ElementType("F8_E4M3", 8, "float8_e4m3fn"),
    ElementType("F8_E8M0", 8, "float8_e8m0fnu"),
    ElementType("F8_E4M3FNUZ", 8, "float8_e4m3fnuz"),
    ElementType("F8_E5M2FNUZ", 8, "float8_e5m2fnuz"),
    ElementType("I16", 16, "int16"),
    ElementType("U16", 16, "uint16"),
    ElementType("F16", 16, "float16"),
    ElementType("BF16", 16, "bfloat16"),
    ElementType("I32", 32, "int32"),
    ElementType("U32", 32, "uint32"),
    ElementType("F32", 32, "float32"),
    ElementType("C64", 64, "complex64"),
    ElementType("F64", 64, "float64"),
    ElementType("I64", 64, "int64"),
    ElementType("U64", 64, "uint64"),
)
BY_CODE = {each.code: each for each in ALL}
BY_NAME = {each.name: each for each in ALL if each.name}
