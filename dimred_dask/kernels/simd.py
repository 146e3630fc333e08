"""Fixed-width SIMD vectors that stay in registers across a Numba loop.

Numba keeps an accumulator array in memory, because it might alias the operands. An LLVM vector
stays in registers, which more than doubles the speed of sparse products. LLVM splits the vector
to fit the processor's register width.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

# Typed as Any: Numba's type annotation includes the typing context, which callers do not pass.
intrinsic: Any = extending.intrinsic

WIDTH_MULTIPLE = 16  # Vector widths are multiples of this: one cache line of float32.
_MAX_VECTOR_BYTES = 256  # Half of the AVX2 registers, which leaves the rest for operands.
_CACHE_LINE_BYTES = 64


def pad_width(width: int) -> int:
    """Round `width` up to a multiple of `WIDTH_MULTIPLE`."""
    return -(-width // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


def get_max_width(dtype: np.dtype) -> int:
    """Return the width of the largest vector of `dtype` that stays in registers."""
    return _MAX_VECTOR_BYTES // dtype.itemsize


def aligned_zeros(row_count: int, width: int, dtype: np.dtype) -> np.ndarray:
    """Return a zero matrix whose rows are aligned to cache lines and padded from `width`."""
    byte_count = row_count * pad_width(width) * dtype.itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(row_count, pad_width(width))


def ensure_aligned(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `matrix` in the layout of `aligned_zeros`, copying it only if necessary."""
    row_count, width = matrix.shape
    is_aligned = width % WIDTH_MULTIPLE == 0 and matrix.ctypes.data % _CACHE_LINE_BYTES == 0
    if is_aligned and matrix.dtype == dtype and matrix.flags.c_contiguous:
        return matrix
    copy = aligned_zeros(row_count, width, dtype)
    copy[:, :width] = matrix
    return copy


def create_width_tag(width: int) -> tuple[int, ...]:
    """Return a tuple whose length encodes `width`, which makes it a compile-time constant."""
    return (0,) * (width // WIDTH_MULTIPLE)


class _VectorType(types.Type):
    """The Numba type of a vector of `count` elements of `dtype`."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, vector_type.count))


def _get_pointer(
    context: Any, builder: Any, array_type: Any, arguments: Any, pointee_type: Any
) -> Any:
    """Return a pointer to `array[offset]`, where `arguments` starts with array and offset."""
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee_type.as_pointer())


def build_broadcast(builder: Any, value: Any, vector_type: Any) -> Any:
    """Emit the instructions for a vector of `vector_type` whose elements all equal `value`."""
    int32 = ir.IntType(32)
    zero_vector = ir.Constant(vector_type, None)
    first_element = builder.insert_element(zero_vector, value, int32(0))
    zero_indices = ir.Constant(ir.VectorType(int32, vector_type.count), None)
    return builder.shuffle_vector(first_element, zero_vector, zero_indices)


@intrinsic
def zeros(_: Any, like: Any, tag: Any) -> Any:
    """Return a zero vector with the element type of `like` and the width that `tag` encodes."""
    vector_type = _VectorType(like.dtype, tag.count * WIDTH_MULTIPLE)
    return vector_type(like, tag), lambda context, *_: ir.Constant(
        context.get_value_type(vector_type), None
    )


@intrinsic
def load(_: Any, array: Any, offset: Any, tag: Any) -> Any:
    """Load a vector from flat index `offset` of a C-ordered `array`."""
    vector_type = _VectorType(array.dtype, tag.count * WIDTH_MULTIPLE)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        llvm_type = context.get_value_type(vector_type)
        return builder.load(_get_pointer(context, builder, array, arguments, llvm_type), align=4)

    return vector_type(array, types.intp, tag), generate_code


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at flat index `offset` of a C-ordered `array`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        address = _get_pointer(context, builder, array, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=4)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Return ``total + factor * vector``."""

    def generate_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        total, factor, vector = arguments
        factors = build_broadcast(builder, factor, vector.type)
        product = builder.fmul(factors, vector, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return total(total, total.dtype, vector), generate_code


@intrinsic
def add(_: Any, total: Any, vector: Any) -> Any:
    """Return ``total + vector``."""

    def generate_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments)

    return total(total, vector), generate_code


def _convert_elements(builder: Any, vector: Any, target_type: Any) -> Any:
    if vector.type == target_type:
        return vector
    is_widening = isinstance(target_type.element, ir.DoubleType)
    return (builder.fpext if is_widening else builder.fptrunc)(vector, target_type)


@intrinsic
def convert(_: Any, vector: Any, like: Any) -> Any:
    """Convert `vector` to the element type of the array `like`."""
    converted = _VectorType(like.dtype, vector.count)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _convert_elements(builder, arguments[0], context.get_value_type(converted))

    return converted(vector, like), generate_code


@intrinsic
def prefetch(_: Any, array: Any, offset: Any, tag: Any) -> Any:
    """Prefetch the cache lines of the vector at flat index `offset` of `array`."""
    line_count = tag.count * WIDTH_MULTIPLE * array.dtype.bitwidth // (8 * _CACHE_LINE_BYTES)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        byte = ir.IntType(8)
        int32 = ir.IntType(32)
        address = _get_pointer(context, builder, array, arguments, byte)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for line in range(line_count):
            line_address = builder.gep(address, [int32(line * _CACHE_LINE_BYTES)])
            # The flags mean: for reading, into all cache levels, data and not instructions.
            builder.call(function, [line_address, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp, tag), generate_code
