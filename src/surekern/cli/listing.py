"""surekern list."""

from surekern.cli.common import AsJson, Op, family, print_json, print_table
from surekern.cli.schema import serialize_kernel
from surekern.cli.streams import divert_stdout


def list_kernels(op: Op = None, as_json: AsJson = False) -> None:
    """List the kernels, best first for each operator."""
    with divert_stdout():
        described = [serialize_kernel(kernel) for kernel in family(op)]
    if as_json:
        print_json(described)
        return
    precisions: dict[tuple[str, ...], list[str]] = {}
    for kernel in described:
        precision = kernel.pop("precision")
        precisions.setdefault(tuple(kernel.values()), []).append(precision)
    headings = "operator", "target", "instruction set", "layout", "name", "precisions"
    print_table(headings, ((*kernel, " ".join(names)) for kernel, names in precisions.items()))
