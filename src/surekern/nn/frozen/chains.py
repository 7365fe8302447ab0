"""Finding where a module's forward gives one child's output to another child and to nothing else.

This reads the forward's source. Tracing would see only the branches that it happened to take.
"""

import ast
import dis
import inspect
from collections import Counter
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from surekern.nn.selection import is_patched

# Each could see a value between two statements, or leave part of a statement out.
_OPAQUE = ast.Try, ast.TryStar, ast.With, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal
_CONDITIONAL = ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.comprehension
_REFLECTIVE = {"super", "locals", "vars", "eval", "exec"}


def is_sequential(module: nn.Module) -> bool:
    kind: Any = type(module)
    inherits = kind.forward is nn.Sequential.forward and kind.__iter__ is nn.Sequential.__iter__
    return inherits and not is_patched(kind, "forward")


def next_children(module: nn.Module) -> dict[str, str]:
    """Map a child's name to that of the child which alone takes its output.

    Both are called with one argument, and the forward mentions neither of them anywhere else.
    """
    if is_sequential(module):
        return dict(pairwise(module._modules))
    forward = inspect.getattr_static(type(module), "forward")
    function = _syntax_of(forward.__code__) if inspect.isfunction(forward) else None
    if function is None or not forward.__code__.co_argcount or forward.__code__.co_cellvars:
        return {}
    nodes, me = list(ast.walk(function)), forward.__code__.co_varnames[0]
    names = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    read = Counter(name for node in nodes if (name := _attribute(node, me)))
    if names[me] != read.total() or _REFLECTIVE & set(names) or _has(function, _OPAQUE):
        return {}
    pairs = [pair for node in nodes for pair in _pairs(node, me)]
    return {a: b for a, b in pairs if a and b and read[a] == read[b] == 1}


def _syntax_of(code: CodeType) -> ast.AST | None:
    """Return a method's syntax, unless its file is missing or has changed since it was imported."""
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.increment_lineno(ast.parse("".join(["if True:\n", *lines])), first - 2)
        match tree.body:
            case [ast.If(body=[ast.FunctionDef() as function])]:
                compiled = compile(ast.Module([function], []), "", "exec").co_consts
                if any(
                    _names_in(each) == _names_in(code) for each in compiled if inspect.iscode(each)
                ):
                    return function
    except (OSError, SyntaxError):
        pass
    return None


def _names_in(code: CodeType) -> list[Any]:
    named = *dis.hasname, *dis.haslocal, *dis.hasfree
    return [(i.argval, i.positions) for i in dis.get_instructions(code) if i.opcode in named]


def _has(node: ast.AST, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _attribute(node: ast.AST, me: str) -> str | None:
    match node:
        case ast.Attribute(ast.Name(owner), name, ast.Load()) if owner == me:
            return name
    return None


def _call(node: ast.AST, me: str) -> tuple[str | None, Any]:
    """Return the name and the argument of `self.name(argument)`."""
    match node:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return _attribute(function, me), argument
    return None, None


def _pairs(node: ast.AST, me: str) -> list[tuple[str | None, str | None]]:
    outer, argument = _call(node, me)
    pairs = [(_call(argument, me)[0], outer)]
    for block in getattr(node, "body", None), getattr(node, "orelse", None):
        if isinstance(block, list):
            pairs += [_in_turn(*statements, me) for statements in pairwise(block)]
    return pairs


def _in_turn(first: ast.AST, second: ast.AST, me: str) -> tuple[str | None, str | None]:
    """Match `v = self.a(...)`, then a statement that reads v once, in `self.b(v)`, and ends it."""
    match first, second:
        case ast.Assign([ast.Name(variable)], value), ast.Assign([ast.Name(again)], rest):
            if again != variable:
                return None, None
        case ast.Assign([ast.Name(variable)], value), ast.Return(rest) if rest:
            pass
        case _:
            return None, None
    nodes = list(ast.walk(rest))
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == variable]
    if len(uses) != 1 or _has(rest, _CONDITIONAL):
        return None, None
    takers = [name for name, argument in (_call(n, me) for n in nodes) if argument is uses[0]]
    return _call(value, me)[0], next(iter(takers), None)
