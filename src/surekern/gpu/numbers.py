"""Number types and sizes, in kernels and on the host."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def power_of_two_from(value: int) -> int:
    """Return the least power of two that is at least `value`. Triton's own is slow to call."""
    return 1 << max(value - 1, 0).bit_length()


def blocks_of(size: int, total: int) -> int:
    return -(-total // size)


@triton.constexpr_function
def computing_type(pointer_type: tl.dtype) -> tl.dtype:
    return tl.float64 if pointer_type.element_ty == tl.float64 else tl.float32


@triton.jit
def load_real(array: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Return stored values in their computing type, and 0 outside."""
    return tl.load(array + at, inside, 0).to(computing_type(array.dtype))


@triton.jit
def store_real(array: tl.tensor, at: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    value = value.to(computing_type(array.dtype))
    if _INTERPRETED and array.dtype.element_ty == tl.bfloat16:
        # A GPU rounds to nearest, but the interpreter drops the low bits.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True)
        value = tl.where(value == value, rounded, value)
    tl.store(array + at, value, inside)


@triton.jit
def not_a_number(like: tl.tensor) -> tl.tensor:
    # Triton refuses a global NaN, which it takes to have changed since the kernel was compiled.
    return tl.zeros_like(like) + float("nan")
