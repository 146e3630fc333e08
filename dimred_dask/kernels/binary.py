"""Access to the bytes of a file from kernels."""

from typing import Any

from numba import types

from .simd import intrinsic


@intrinsic
def get_data_pointer(_typing_context: Any, array: Any) -> Any:
    """Return a raw pointer to `array`.

    Passing an array to a function updates its reference count, which costs more than parsing a
    number.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate_code
