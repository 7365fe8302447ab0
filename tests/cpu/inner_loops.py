"""Print kernels' inner loops as JSON. The arguments are LLVM's triple, then the kernels' names.

The CPU comes from Numba's variables. Nothing is linked or run, so it need not be like this one.
"""

import json
import re
import sys
from pkgutil import resolve_name

import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.get_process_triple = lambda: sys.argv[1]

from surekern.core.numbers import dtype_named  # noqa: E402
from surekern.cpu import compiler  # noqa: E402


class Assembled(Exception):
    pass


def assemble(library):
    machine = library.codegen._tm
    # The comments name loops and spills.
    machine.set_asm_verbosity(True)
    raise Assembled(machine.emit_assembly(library._final_module))


def inner_loops(assembly):
    blocks = re.findall(r"^(?:\.LBB|\W+%bb\.)(\w+):(.*\n(?:[ \t].*\n)*)", assembly, re.M)
    loops = {label: text for label, text in blocks if "This Inner Loop Header" in text}
    for _, text in blocks:
        if (header := re.search(r"in Loop: Header=BB(\w+)", text)) and header[1] in loops:
            loops[header[1]] += text
    return list(loops.values())


def loops_of(name):
    path, _, precision = name.partition(" ")
    kernel, stored = resolve_name(f"surekern.ops.{path}"), dtype_named(precision or "float32")
    if not isinstance(kernel, compiler.CompiledKernel):
        _, kernel = kernel(stored)
    try:
        kernel.compile(stored)
    except Assembled as assembled:
        return inner_loops(*assembled.args)


compiler._KernelLibrary._finalize_final_module = assemble
print(json.dumps({name: loops_of(name) for name in sys.argv[2:]}))
