"""LLVM intrinsics on bit-packed words, for use inside Numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types

from .simd import intrinsic

CALLS_PER_WORD = 16  # The number of 2-bit genotype calls in a 32-bit word.


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    """Return the number of set bits in `word`."""

    def generate_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), generate_code


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, or 64 if `word` is 0."""

    def generate_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.uint64), generate_code


@intrinsic
def store_code_values(_: Any, out: Any, offset: Any, word: Any, code_values: Any) -> Any:
    """Decode the 2-bit codes of a 32-bit `word` into `out`, starting at flat index `offset`.

    `code_values` is a tuple with the value of each of the four codes. The word is decoded as one
    vector, without a lookup table or a branch.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        int32 = ir.IntType(32)
        word_vector = ir.VectorType(int32, CALLS_PER_WORD)

        def broadcast(value: Any) -> Any:
            zero_vector = ir.Constant(ir.VectorType(value.type, CALLS_PER_WORD), None)
            first_element = builder.insert_element(zero_vector, value, int32(0))
            return builder.shuffle_vector(
                first_element, zero_vector, ir.Constant(word_vector, None)
            )

        def test_bit(bit: int) -> Any:
            masks = ir.Constant(
                word_vector, [int32(1 << (2 * i + bit)) for i in range(CALLS_PER_WORD)]
            )
            masked = builder.and_(broadcast(arguments[2]), masks)
            return builder.icmp_unsigned("!=", masked, ir.Constant(word_vector, None))

        value_vectors = [broadcast(builder.extract_value(arguments[3], code)) for code in range(4)]
        candidates = [
            builder.select(test_bit(0), value_vectors[code + 1], value_vectors[code])
            for code in (2, 0)
        ]
        values = builder.select(test_bit(1), *candidates)
        data = context.make_array(out)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), values.type.as_pointer())
        builder.store(values, address, align=4)

    return types.void(out, types.intp, types.uint32, code_values), generate_code
