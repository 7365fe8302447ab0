"""The two types that kernels compute with: vectors in registers and spans of memory."""

from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox
from numpy.typing import NDArray

from surekern.core.numbers import COMPUTED_IN, DType
from surekern.cpu.target import ISA

_Element = TypeVar("_Element", bound=np.generic)

if TYPE_CHECKING:
    # Callers pass arrays, and compiled code indexes spans as it would arrays.
    Stored: TypeAlias = Any
    Real: TypeAlias = Any
    In: TypeAlias = NDArray[_Element]
    Out: TypeAlias = NDArray[_Element]
else:

    class Stored:
        """The float type that a kernel is compiled for."""

    class Real:
        """The type that `Stored` is computed in."""

    class In(Generic[_Element]):
        """A contiguous array, whose memory compiled code sees as a flat, read-only span."""

    class Out(Generic[_Element]):
        """The same, writable."""


Vector: TypeAlias = Any
"""One register of lanes. It exists only in compiled code."""

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")

    def of(self, element: Any) -> "VectorType":
        return VectorType(element, self.lanes)


class SpanType(types.Type):  # type: ignore[misc]
    """An address and a length. Half-precision items are stored as 16 bits and read as float32."""

    def __init__(self, dtype: DType, writable: bool) -> None:
        self.storage, self.writable = dtype, writable
        self.element = getattr(types, COMPUTED_IN[dtype].name)
        super().__init__(f"{'Out' if writable else 'In'}_{dtype.name}")

    @property
    def is_half(self) -> bool:
        return self.storage.itemsize * 8 != self.element.bitwidth

    @property
    def vector(self) -> VectorType:
        return VectorType(self.element, ISA.vector_bytes * 8 // self.element.bitwidth)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, span: SpanType) -> None:
        stored = types.uint16 if span.is_half else span.element
        super().__init__(manager, span, [("data", types.CPointer(stored)), ("size", types.intp)])


def numba_type(annotation: Any, stored: DType) -> Any:
    """Return the type that an annotation stands for in a kernel compiled for `stored`."""
    if (access := get_origin(annotation)) in (In, Out):
        (element,) = get_args(annotation)
        dtype = {Stored: stored, Real: COMPUTED_IN[stored]}.get(element) or np.dtype(element)
        return SpanType(dtype, access is Out)
    if issubclass(annotation, tuple):
        fields = [numba_type(field, stored) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    return {int: types.intp, float: types.float64, bool: types.boolean}[annotation]


# From NumPy's stable C interface: the words of PyArrayObject after the object header.
_RANK, _FLAGS = (object.__basicsize__ + 8 * word for word in (1, 6))
_WRITEABLE, _MAX_RANK = 0x400, 64


@unbox(SpanType)  # type: ignore[untyped-decorator]
def _span_from_array(span: SpanType, array: Any, c: Any) -> Any:
    """Take an array's memory, or raise: the last guard before code without bounds checks.

    A tuple is an address and a length, for which the caller vouches. None is an empty span.
    """
    b = c.builder
    # Numba's array structure: owner, parent, size, item size, data, then shape and strides.
    fields = cgutils.alloca_once(b, I64, size=5 + 2 * _MAX_RANK)
    for field in 2, 4:
        b.store(I64(0), b.gep(fields, [I64(field)]))
    failed = c.pyapi.numba_array_adaptor(array, b.bitcast(fields, c.pyapi.voidptr))
    accepted = cgutils.alloca_once_value(b, b.icmp_unsigned("==", array, c.pyapi.borrow_none()))
    is_tuple = b.icmp_unsigned("==", c.pyapi.get_type(array), c.pyapi.get_c_object("PyTuple_Type"))
    with b.if_then(is_tuple), b.if_then(b.icmp_signed("==", c.pyapi.tuple_size(array), I64(2))):
        start, length = (c.pyapi.long_as_longlong(c.pyapi.tuple_getitem(array, i)) for i in (0, 1))
        b.store(length, b.gep(fields, [I64(2)]))
        b.store(start, b.gep(fields, [I64(4)]))
        # A tensor whose storage has been freed has the address 0.
        somewhere = b.and_(b.icmp_signed(">", start, I64(0)), b.icmp_signed(">", length, I64(0)))
        b.store(b.or_(somewhere, cgutils.is_null(b, length)), accepted)
    size, itemsize, data = (b.load(b.gep(fields, [I64(i)])) for i in (2, 3, 4))
    with b.if_then(cgutils.is_null(b, failed)):
        rank, flags = (
            b.load(cgutils.pointer_add(b, array, at, I32.as_pointer())) for at in (_RANK, _FLAGS)
        )
        rank, reach = b.zext(rank, I64), cgutils.alloca_once_value(b, itemsize)
        with cgutils.for_range(b, rank) as axis:
            extent = b.gep(fields, [b.add(axis.index, I64(5))])
            step = b.mul(b.sub(b.load(extent), I64(1)), b.load(b.gep(extent, [rank])))
            b.store(b.add(b.load(reach), step), reach)
        dense = b.or_(
            b.icmp_signed("==", b.load(reach), b.mul(size, itemsize)), cgutils.is_null(b, size)
        )
        needed = I32(_WRITEABLE * span.writable)
        permitted = b.icmp_signed("==", b.and_(flags, needed), needed)
        right_type = b.icmp_signed("==", itemsize, I64(span.storage.itemsize))
        b.store(b.and_(b.and_(dense, permitted), right_type), accepted)
    refused = b.not_(b.load(accepted))
    with cgutils.if_unlikely(b, refused):
        wanted = f"{'writable ' * span.writable}contiguous {span.storage} array"
        c.pyapi.err_set_string(
            "PyExc_TypeError", f"the kernel needs a {wanted} whose memory is not freed"
        )
    result = cgutils.create_struct_proxy(span)(c.context, b)
    result.data, result.size = b.inttoptr(data, result.data.type), size
    return NativeValue(result._getvalue(), is_error=refused)
