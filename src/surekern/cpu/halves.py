"""IR that converts between float32 lanes and the 16 bits of float16 or bfloat16.

Both directions are exact IEEE conversions: round to nearest even, with NaN kept as NaN.
"""

from functools import partial

from llvmlite import ir

from surekern.core.numbers import DType
from surekern.cpu.emit import IR, Code, constant, suffix
from surekern.cpu.target import CONVERTS_FLOAT16
from surekern.cpu.types import I16, I32

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = (127 - 14) << 23
_OVERFLOW = (127 + 16) << 23
_ONE_HALF = 126 << 23


def widen_half(code: Code, half: IR, dtype: DType) -> IR:
    b, lanes = code.builder, half.type.count
    floats, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(I32, lanes)
    word = partial(constant, words)
    if dtype.name == "bfloat16":
        return b.bitcast(b.shl(b.zext(half, words), word(16)), floats)
    if CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(half, ir.VectorType(ir.HalfType(), lanes)), floats)
    bits = b.zext(half, words)
    normal = b.add(b.shl(b.and_(bits, word(0x7FFF)), word(13)), word(_REBIAS))
    # A subnormal is given a leading 1, which a float subtraction then takes away.
    lifted = b.bitcast(b.add(normal, word(1 << 23)), floats)
    subnormal = b.bitcast(b.fsub(lifted, constant(floats, 2.0**-14)), words)
    size = b.select(b.icmp_signed("<", normal, word(_SMALLEST_NORMAL)), subnormal, normal)
    size = b.select(b.icmp_signed("<", normal, word(_OVERFLOW)), size, b.add(normal, word(_REBIAS)))
    return b.bitcast(b.or_(size, b.shl(b.and_(bits, word(0x8000)), word(16))), floats)


def narrow_to_half(code: Code, value: IR, dtype: DType) -> IR:
    b, lanes = code.builder, value.type.count
    halves, words = ir.VectorType(I16, lanes), ir.VectorType(I32, lanes)
    word = partial(constant, words)
    if dtype.name == "float16" and CONVERTS_FLOAT16:
        return b.bitcast(b.fptrunc(value, ir.VectorType(ir.HalfType(), lanes)), halves)

    def rounded(bits: IR, dropped: int) -> IR:
        odd = b.and_(b.lshr(bits, word(dropped)), word(1))
        return b.lshr(b.add(b.add(bits, word((1 << dropped - 1) - 1)), odd), word(dropped))

    is_nan = b.fcmp_unordered("uno", value, value)
    if dtype.name == "bfloat16":
        # Unfenced, LLVM would narrow the mask too, which doubles the shuffles.
        kept = b.select(is_nan, b.bitcast(word(0x7FC00000), value.type), value)
        return b.trunc(rounded(b.bitcast(code.fenced(kept), words), 16), halves)
    bits = b.bitcast(value, words)
    size = b.and_(bits, word(0x7FFFFFFF))
    # Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
    aligned = b.fadd(b.bitcast(size, value.type), constant(value.type, 0.5))
    subnormal = b.sub(b.bitcast(aligned, words), word(_ONE_HALF))
    normal = rounded(b.sub(size, word(_REBIAS)), 13)
    half = b.select(b.icmp_signed("<", size, word(_SMALLEST_NORMAL)), subnormal, normal)
    half = b.select(b.icmp_signed("<", size, word(_OVERFLOW)), half, word(0x7C00))
    half = b.select(is_nan, word(0x7E00), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, word(16)), word(0x8000))), halves)


def widen_pairs(code: Code, bfloat16: IR) -> IR:
    """Return the even elements as float32, then the odd ones. No bit leaves its pair's word."""
    b, lanes = code.builder, bfloat16.type.count
    pairs = b.bitcast(bfloat16, words := ir.VectorType(I32, lanes // 2))
    even, odd = b.shl(pairs, constant(words, 16)), b.and_(pairs, constant(words, 0xFFFF0000))
    return b.bitcast(code.shuffle(even, range(lanes), odd), ir.VectorType(ir.FloatType(), lanes))


def narrow_pairs(code: Code, value: IR) -> IR:
    """Undo `widen_pairs`. A NaN must be quiet, as those of arithmetic are, or a bfloat16."""
    b, lanes = code.builder, value.type.count
    halves, bits = ir.VectorType(I16, lanes), b.bitcast(value, ir.VectorType(I32, lanes))
    even, odd = (code.shuffle(bits, range(i, i + lanes // 2)) for i in (0, lanes // 2))
    sixteen, by_turns = constant(even.type, 16), [i + lanes * (i % 2) for i in range(lanes)]
    kept, dropped = (
        code.shuffle(b.bitcast(first, halves), by_turns, b.bitcast(second, halves))
        for first, second in ((b.lshr(even, sixteen), odd), (even, b.shl(odd, sixteen)))
    )
    # With the last kept bit among them, dropped bits of just a half round to even.
    dropped = b.or_(dropped, b.and_(kept, constant(halves, 1)))
    up = b.sext(b.icmp_unsigned(">", dropped, constant(halves, 0x8000)), halves)
    # Neither NaN that is all ones may wrap round to a zero.
    rounded = code.call(f"llvm.ssub.sat.{suffix(halves)}", halves, kept, up)
    return code.call(f"llvm.umax.{suffix(halves)}", halves, rounded, kept)
