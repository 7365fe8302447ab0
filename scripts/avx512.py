"""Check the CPU kernels' AVX-512 machine code on a CPU that lacks it, in the Bochs emulator.

    pip install bochscpu-python==0.4.0    # needs glibc 2.38
    python scripts/avx512.py znver5 [operator or precision ...]

Bochs runs only the kernels, on this process's own memory and one thread.
"""

import ctypes
import itertools
import mmap
import os
import struct
import sys
from pathlib import Path

import bochscpu
import bochscpu.cpu
import bochscpu.memory
import numpy as np

_AVX512 = "+avx2,+fma,+f16c,+avx512f,+avx512vl,+avx512bw,+avx512dq"
CPUS = {
    "skylake-avx512": _AVX512,
    "alderlake": "+avx2,+fma,+f16c,+avxvnni",
    "sapphirerapids": f"{_AVX512},+avx512vnni,+avx512bf16,+avx512fp16",
    "znver5": f"{_AVX512},+avx512vnni,+avx512bf16,+sse4a,-avx512vp2intersect",
}
PAGE, HUGE_PAGE = 1 << 12, 1 << 30
HALT = 0xF4
SAPPHIRE_RAPIDS = 30


def choose_model(number):
    """Set Bochs's `cpu.model`, which the bindings leave at a CPU without VNNI."""
    bochs = ctypes.CDLL(bochscpu._bochscpu.__file__)
    setting = bochs["_ZN13bx_real_sim_c14get_param_enumEPKcP10bx_param_c"]
    setting.restype = ctypes.c_void_p
    model = ctypes.c_void_p(setting(None, b"cpu.model", None))
    bochs["_ZN14bx_param_num_c9set_rangeEmm"](model, 0, number)
    bochs["_ZN14bx_param_num_c3setEl"](model, number)


class Machine:
    """An emulated CPU whose virtual addresses are this process's."""

    def __init__(self):
        self.memory = np.frombuffer(mmap.mmap(-1, 8 << 20), np.uint64)
        self.start = self.memory.ctypes.data
        # The first page holds where a call returns to, and the next ones the page tables.
        self.memory[0], self.pages, self.tables = HALT, [], {}
        mapped = Path("/proc/self/maps").read_text().splitlines()
        near = {
            int(line.split("-")[0], 16) // HUGE_PAGE for line in mapped if "vsyscall" not in line
        }
        self.pages = sorted({page + step for page in near for step in range(-64, 64)})
        for slot, page in enumerate(self.pages):
            table = self.tables.setdefault(page >> 9, 2 + len(self.tables))
            self.memory[512 + (page >> 9)] = self.physical(self.start + table * PAGE) | 0x27
            self.memory[512 * table + page % 512] = slot * HUGE_PAGE | 0xE7
        choose_model(SAPPHIRE_RAPIDS)
        self.session, self.hook, self.fault = bochscpu.Session(), bochscpu.Hook(), None
        self.session.missing_page_handler = self.attach
        self.hook.hlt = lambda session, cpu: session.stop()
        self.hook.exception = self.trap

    def physical(self, address):
        return self.pages.index(address // HUGE_PAGE) * HUGE_PAGE + address % HUGE_PAGE

    def attach(self, physical):
        slot, offset = divmod(physical & -PAGE, HUGE_PAGE)
        bochscpu.memory.page_insert(physical & -PAGE, self.pages[slot] * HUGE_PAGE + offset)

    def trap(self, session, cpu, vector, code):
        self.fault = self.fault or f"exception {vector} at {session.cpu.rip:#x}"
        session.stop()

    def call(self, function, arguments):
        """Call by the System V convention, with integers and floats. Return eax."""
        state, words, floats, stack = bochscpu.State(), [], [], []
        for argument in arguments:
            registers, most = (floats, 8) if isinstance(argument, float) else (words, 6)
            bits = np.float64(argument).view(np.uint64) if registers is floats else argument % 2**64
            (registers if len(registers) < most else stack).append(int(bits))
        for name, word in zip(("rdi", "rsi", "rdx", "rcx", "r8", "r9"), words, strict=False):
            setattr(state, name, word)
        vectors = state.zmm
        for vector, bits in zip(vectors, floats, strict=False):
            vector.q = [bits] + [0] * 7
        top = len(self.memory) - 1025
        self.memory[top : top + 1 + len(stack)] = [self.start, *stack]
        bochscpu.cpu.set_long_mode(state)
        state.zmm, state.rip, state.rsp = vectors, function, self.start + 8 * top
        state.cr3, state.cr4 = self.physical(self.start + PAGE), state.cr4 | 0x40600
        state.xcr0, state.mxcsr, state.mxcsr_mask, state.rflags = 0xE7, 0x1F80, 0xFFFF, 2
        state.cs, state.ss, state.ds = (
            _segment(8, 0x229B),
            _segment(16, 0xC093),
            _segment(16, 0xC093),
        )
        self.session.cpu.state, self.fault = state, None
        self.session.run([self.hook])
        if self.fault:
            raise RuntimeError(self.fault)
        return self.session.cpu.state.rax % 2**32


def _segment(selector, attributes):
    segment = bochscpu.Segment()
    segment.present, segment.selector, segment.attr = True, selector, attributes
    segment.limit = 0xFFFFFFFF
    return segment


def flattened(kind, value):
    """Yield the words that Numba passes for a value."""
    if hasattr(kind, "storage"):
        is_array = isinstance(value, np.ndarray)
        yield from (value.ctypes.data, value.size) if is_array else value or (0, 0)
    elif hasattr(kind, "count"):
        yield from itertools.chain(*map(flattened, kind, value))
    else:
        yield float(value) if kind.name == "float64" else int(value)


def emulated(machine, compiled):
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    returned, result = compiled.signature.return_type, ctypes.create_string_buffer(64)
    kinds = returned if hasattr(returned, "count") else [returned]
    layout = "".join({"bool": "?", "float64": "d"}.get(kind.name, "q") for kind in kinds)

    def run(*arguments):
        words = itertools.chain(*map(flattened, compiled.signature.args, arguments))
        places = ctypes.addressof(result), ctypes.addressof(result) + 56
        if machine.call(address, [*places, *words]) not in (0, 2**32 - 2):
            raise RuntimeError("the kernel raised an exception")
        values = struct.unpack_from(layout, result)
        return values if len(values) > 1 else values[0]

    return run


def main(cpu, *wanted):
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=CPUS[cpu])
    import surekern
    from surekern.cpu.compiler import CompiledKernel
    from surekern.ops import checking

    def load(kernel, stored):
        return kernel.setdefault(stored, emulated(machine, kernel.compile(stored)))

    machine, CompiledKernel.__missing__ = Machine(), load
    surekern.set_num_threads(1)
    for kernel in surekern.kernels(target="cpu"):
        if not wanted or {kernel.op, kernel.precision} & set(wanted):
            report = checking.check(kernel, isolate=False)
            report.raise_if_failed()
            print(kernel.op, kernel.precision, kernel.layout, report.cases, "cases", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # The bindings crash while Python shuts down.
    os._exit(0)
