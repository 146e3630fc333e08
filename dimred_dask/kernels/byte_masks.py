"""An LLVM intrinsic that compares many bytes of a text at once, for use inside Numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types

from .simd import build_broadcast, intrinsic

MASK_LENGTH = 64  # The number of bytes that are compared.


@intrinsic
def match_bytes(_: Any, text: Any, offset: Any, low: Any, high: Any) -> Any:
    """Return a word whose bit i is set if ``low <= text[offset + i] <= high``.

    `text` is a pointer to at least ``offset + MASK_LENGTH`` bytes.
    """

    def generate_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer, start, low_value, high_value = arguments
        vector = ir.VectorType(ir.IntType(8), MASK_LENGTH)
        address = builder.bitcast(builder.gep(pointer, [start]), vector.as_pointer())
        low_values = build_broadcast(builder, low_value, vector)
        distances = builder.sub(builder.load(address, align=1), low_values)
        max_distances = build_broadcast(builder, builder.sub(high_value, low_value), vector)
        matches = builder.icmp_unsigned("<=", distances, max_distances)
        return builder.bitcast(matches, ir.IntType(MASK_LENGTH))

    return types.uint64(text, types.intp, types.uint8, types.uint8), generate_code
