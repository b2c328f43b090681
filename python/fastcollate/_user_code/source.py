"""Finds a function's syntax tree, and compiles changed copies of it.

Source is trusted only if compiling it gives the function's own code object. So a file that was
edited after its import, or code that a tool has rewritten, is never mistaken for what runs.
"""

import __future__

import ast
import copy
import functools
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._errors import Declined

Definition = ast.FunctionDef | ast.Lambda
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_MOST_FUNCTIONS = 1024


def is_watched() -> bool:
    """Returns whether a debugger is attached, whose user expects to step through the original."""
    monitoring = getattr(sys, "monitoring", None)
    has_debugger = monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID)
    return bool(has_debugger) or sys.gettrace() is not None


def place_of(code: types.CodeType, node: ast.AST | None = None) -> str:
    """Returns the file and line of a node, or of the function itself, as tracebacks show them."""
    return f"{code.co_filename}, line {getattr(node, 'lineno', code.co_firstlineno)}"


class FunctionSource(NamedTuple):
    """The verified syntax of one function. Nothing may edit these trees."""

    code: types.CodeType
    definition: Definition
    module: ast.Module  # as much of its file as it takes to compile it alike
    path: tuple[int, ...]  # the position of each code object on the way to it, among its siblings

    @property
    def class_name(self) -> str | None:
        """The name of the innermost class around it, which mangles its ``__private`` names."""
        classes = [
            node
            for node in ast.walk(self.module)
            if isinstance(node, ast.ClassDef) and any(n is self.definition for n in ast.walk(node))
        ]
        return classes[-1].name if classes else None

    def recompiled(self, edit: Callable[[Definition], None]) -> types.CodeType:
        """Returns the code of a copy whose body `edit` has changed in place.

        The copy has the same file name and lines. It must use the same variables of outer scopes.
        """
        module, definition = copy.deepcopy((self.module, self.definition))
        edit(definition)
        code = _compile(ast.fix_missing_locations(module), self.code)
        for position in self.path:
            code = list(_children(code))[position]
        assert code.co_freevars == self.code.co_freevars
        return code


def function_with(code: types.CodeType, original: types.FunctionType) -> types.FunctionType:
    """Returns a function with that code, and with the original's globals, closure and defaults."""
    function = types.FunctionType(
        code, original.__globals__, original.__name__, original.__defaults__, original.__closure__
    )
    function.__kwdefaults__, function.__qualname__ = original.__kwdefaults__, original.__qualname__
    return function


def _children(code: types.CodeType) -> Iterator[types.CodeType]:
    return (each for each in code.co_consts if isinstance(each, types.CodeType))


def _compile(module: ast.Module, like: types.CodeType) -> types.CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code: types.CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    return code


_parse: Callable[[str], ast.Module] = functools.lru_cache(16)(ast.parse)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _spans(node: ast.stmt, line: int) -> bool:
    return _first_line(node) <= line <= (node.end_lineno or line)


def _pruned(statement: ast.stmt, line: int) -> ast.stmt:
    """Returns a class without the methods that lie elsewhere, and any other statement as it is."""
    if not isinstance(statement, ast.ClassDef):
        return statement
    pruned = copy.copy(statement)
    pruned.body = [_pruned(each, line) for each in statement.body if _spans(each, line)]
    return pruned if pruned.body else statement


def _path_to(wanted: types.CodeType, code: types.CodeType) -> tuple[int, ...] | None:
    for position, child in enumerate(_children(code)):
        if child == wanted:
            return (position,)
        if (rest := _path_to(wanted, child)) is not None:
            return position, *rest
    return None


def _modules(whole: ast.Module, line: int) -> Iterator[ast.Module]:
    """Yields the line's statement with the file's imports, and without them as a notebook has it.

    Python compiles ``name.method()`` in another way if the same module imports that name.
    """
    own = [_pruned(each, line) for each in whole.body if _spans(each, line)]
    others = [each for each in whole.body if not (_spans(each, line) or isinstance(each, _SCOPES))]
    imports = [
        ast.copy_location(ast.Import([ast.copy_location(ast.alias(name), node)]), node)
        for statement in others
        for node in _at_top_level(statement)
        if isinstance(node, (ast.Import, ast.ImportFrom))
        for alias in node.names
        if (name := (alias.asname or alias.name).partition(".")[0]) != "*"
    ]
    yield ast.Module([*imports, *own], [])
    yield ast.Module(own, [])


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*_SCOPES, ast.expr)):
            yield from _at_top_level(child)


def _read(code: types.CodeType, space: dict[str, object]) -> FunctionSource | str:
    line, unreadable = code.co_firstlineno, f"{code.co_name} has no source that matches its code"
    try:
        whole = _parse("".join(linecache.getlines(code.co_filename, space)))
        for module in _modules(whole, line):
            if (path := _path_to(code, _compile(module, code))) is not None:
                break
        else:
            return unreadable
    except (SyntaxError, ValueError, RecursionError):
        return unreadable
    definitions = [
        node
        for node in ast.walk(module)
        if isinstance(node, Definition)
        and (getattr(node, "name", "<lambda>"), _first_line(node)) == (code.co_name, line)
    ]
    if len(definitions) > 1:  # Only the lambda whose body matters to this code is its source.
        sources = (FunctionSource(code, each, module, path) for each in definitions)
        definitions = [each.definition for each in sources if _is_source_of(each)]
    return FunctionSource(code, definitions[0], module, path) if definitions else unreadable


def _is_source_of(source: FunctionSource) -> bool:
    def mark(definition: Definition) -> None:
        if isinstance(definition, ast.Lambda):
            definition.body = ast.Tuple([definition.body, ast.Constant(_MARK)], ast.Load())

    constants = source.recompiled(mark).co_consts
    return any(each == _MARK or (type(each) is tuple and _MARK in each) for each in constants)


_MARK = "<this is the lambda>"
_sources: dict[tuple[types.CodeType, str], FunctionSource | str] = {}


def source_of(function: object) -> FunctionSource:
    """Returns the syntax of a plain Python function, or raises `Declined`. It is read once."""
    if type(function) is not types.FunctionType:
        raise Declined(f"{type(function).__name__} is not a Python function")
    code = function.__code__
    if (found := _sources.get(key := (code, code.co_filename))) is None:
        if len(_sources) >= _MOST_FUNCTIONS:
            _sources.clear()
        found = _sources[key] = _read(code, function.__globals__)
    if isinstance(found, str):
        raise Declined(f"{found} ({place_of(code)})")
    return found
