"""Reads whether a user's collate function begins with ``default_collate(batch)``.

It must use the samples for nothing else, except to count them. Then no code can tell how that batch
was made. The syntax is read once. What the called name stands for is looked up for each batch.
"""

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._collate.default_first import DefaultFirst
from .._compat.pending_batch import is_default_collate
from .._errors import Declined
from .._guards import Guards
from .._pickling import stored_as
from .source import Definition, is_watched, place_of, source_of

# Through these, code can reach a variable without naming it.
_REFLECTION = frozenset({"locals", "vars", "eval", "exec", "breakpoint"})
# Each of these evaluates all its children, once and in their order.
_IN_ORDER = ast.Call, ast.keyword, ast.Starred, ast.Tuple, ast.List, ast.Subscript, ast.Attribute
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_PLAIN_LOOK_UPS = [
    each.__getattribute__ for each in (object, types.SimpleNamespace, types.ModuleType)
]


@stored_as("DefaultFirstCollate")
class UserCollate(DefaultFirst):
    """Stands in for a function, method, partial or callable object that a user wrote."""

    @staticmethod
    def check_original(original: object, guards: Guards) -> None:
        watched = is_watched()
        guards.condition(lambda: is_watched() == watched)
        if watched:
            raise Declined("a debugger or a tracer is attached")
        _check(_unwrap(original, guards), guards)


class _Call(NamedTuple):
    """A plain function, and the arguments that it gets apart from the samples."""

    function: Any  # of type FunctionType, which a type checker would take for a method
    arguments: tuple[object, ...]  # which come before the samples
    options: dict[str, object]


def _unwrap(collate_fn: Any, guards: Guards) -> _Call:
    """Returns the function that calling this object runs."""
    kind = type(collate_fn)
    if kind is types.FunctionType:
        return _Call(collate_fn, (), {})
    if kind is functools.partial:
        inner, arguments, options = (
            guards.attribute(collate_fn, name) for name in ("func", "args", "keywords")
        )
        guards.contents(options)
        if any(each is getattr(functools, "Placeholder", guards) for each in arguments):
            raise Declined("it is a partial with a placeholder")
    elif kind is types.MethodType:
        inner, arguments, options = collate_fn.__func__, (collate_fn.__self__,), {}
    else:
        inner, arguments, options = _class_attribute(kind, "__call__"), (collate_fn,), {}
        guards.condition(lambda: _class_attribute(type(collate_fn), "__call__") is inner)
        if type(inner) is not types.FunctionType:
            raise Declined("it is not a Python function")
    call = _unwrap(inner, guards)
    return _Call(call.function, (*call.arguments, *arguments), call.options | options)


def _check(call: _Call, guards: Guards) -> None:
    """Raises `Declined` unless the function gives its samples to torch's function alone."""
    function = call.function
    code = guards.attribute(function, "__code__")
    statements = _statements(source_of(function).definition)
    if len(call.arguments) >= code.co_argcount or code.co_flags & inspect.CO_GENERATOR:
        raise Declined(f"it does not begin with default_collate(batch) ({place_of(code)})")
    name = code.co_varnames[len(call.arguments)]
    before, first = _first_call(statements, name, code)
    look_up = _look_up(first.func, before, call, guards)
    is_torchs = is_default_collate(look_up())
    guards.condition(lambda: is_default_collate(look_up()) == is_torchs)
    if not is_torchs:
        raise Declined(
            f"it gives the samples to {ast.unparse(first.func)}, which is not torch's own "
            f"default_collate ({place_of(code, first)})"
        )
    if (use := next(_other_uses(statements, name, first), None)) is not None:
        raise Declined(f"it uses the samples for more than default_collate ({place_of(code, use)})")
    counts = any(_is_count(node, name) for each in statements for node in ast.walk(each))
    if counts and not _has_builtin_len(function, guards):
        raise Declined(f"its len is not Python's own ({place_of(code)})")


def _statements(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return definition.body


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _passes_only(node: ast.Call, name: str) -> bool:
    """Returns whether that variable is the call's only argument."""
    given = [*node.args, *(each.value if each.arg == "batch" else each for each in node.keywords)]
    return len(given) == 1 and _is_name(given[0], name)


def _is_count(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and _is_name(node.func, "len") and _passes_only(node, name)


def _only_reads(node: ast.AST, name: str) -> bool:
    """Returns whether the expression is a constant, a dotted name or the number of samples."""
    if isinstance(node, ast.Attribute):
        return _only_reads(node.value, name)
    return isinstance(node, (ast.Name, ast.Constant)) or _is_count(node, name)


def _call_evaluated_first(node: ast.AST, name: str) -> ast.Call | None:
    """Returns the call that gets the samples, if the expression does nothing before it but read."""
    if isinstance(node, _COMPREHENSIONS):
        return _call_evaluated_first(node.generators[0].iter, name)
    if not isinstance(node, _IN_ORDER):
        return None
    if isinstance(node, ast.Call) and _only_reads(node.func, name) and _passes_only(node, name):
        return node
    working = (child for child in ast.iter_child_nodes(node) if not _only_reads(child, name))
    return next((_call_evaluated_first(child, name) for child in working), None)


def _first_call(
    statements: list[ast.stmt], name: str, code: types.CodeType
) -> tuple[list[ast.stmt], ast.Call]:
    """Returns the call with which the function begins, after the statements that only prepare.

    Any other statement could edit what the samples are views of, once they have been copied.
    """
    for position, statement in enumerate(statements):
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            if any(name == (each.asname or each.name).split(".")[0] for each in statement.names):
                break
            continue
        if not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)):
            break
        if statement.value is None or not _only_reads(statement.value, name):
            if statement.value and (call := _call_evaluated_first(statement.value, name)):
                return statements[:position], call
            break
        targets = _targets(statement)
        if not all(isinstance(each, ast.Name) and each.id != name for each in targets):
            break
    place = place_of(code, statement)
    raise Declined(f"it does not begin with default_collate({name}) ({place})")


def _targets(statement: ast.stmt) -> list[ast.expr]:
    """Returns what an assignment assigns to, with its tuples taken apart."""
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return [statement.target]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [part for each in targets for part in getattr(each, "elts", [each])]


def _may_read(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return isinstance(node.ctx, ast.Load) and (node.id == name or node.id in _REFLECTION)
    if isinstance(node, ast.AugAssign):
        return _is_name(node.target, name)
    return isinstance(node, ast.Attribute) and node.attr == "f_locals"


def _other_uses(statements: list[ast.stmt], name: str, first: ast.Call) -> Iterator[ast.AST]:
    """Yields the nodes that may see the samples, until their variable gets another value."""
    for statement in statements:
        nodes = list(ast.walk(statement))
        calls = (node for node in nodes if node is first or _is_count(node, name))
        given = (each for call in calls for each in ast.iter_child_nodes(call))
        allowed = {each.value if isinstance(each, ast.keyword) else each for each in given}
        for node in nodes:
            if node not in allowed and _may_read(node, name):
                yield node
        if any(_is_name(each, name) for each in _targets(statement)):
            return


def _variables(code: types.CodeType) -> Iterator[str]:
    """Yields the names that are not global in this code, or in a function inside it."""
    yield from (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _variables(each)


def _has_builtin_len(function: Any, guards: Guards) -> bool:
    found = guards.item(function.__globals__, "len") or guards.item(function.__builtins__, "len")
    is_builtin = type(found) is types.BuiltinFunctionType and found.__name__ == "len"
    return is_builtin and "len" not in _variables(function.__code__)


def _look_up(
    node: ast.expr, before: list[ast.stmt], call: _Call, guards: Guards
) -> Callable[[], object]:
    """Returns a function that gives a dotted name's value, or None. It runs no code of the user."""
    name = getattr(node, "attr", getattr(node, "id", "__"))
    if name.startswith("__"):  # which a class may mangle
        return lambda: None
    if isinstance(node, ast.Attribute):
        owner = _look_up(node.value, before, call, guards)
        return lambda: _stored_attribute(owner(), name)
    for position, statement in reversed(list(enumerate(before))):
        if (imported := _imported(statement, name)) is not None:
            return imported
        if any(_is_name(each, name) for each in _targets(statement)):
            assert isinstance(statement, (ast.Assign, ast.AnnAssign))
            is_whole = not any(isinstance(n, (ast.Tuple, ast.List)) for n in ast.walk(statement))
            if not (is_whole and statement.value):
                return lambda: None
            return _look_up(statement.value, before[:position], call, guards)
    function, code = call.function, call.function.__code__
    if name in code.co_freevars and function.__closure__:
        return functools.partial(_contents, function.__closure__[code.co_freevars.index(name)])
    if name in (*code.co_varnames, *code.co_cellvars):
        value = _argument(call, name, guards)
        return lambda: value
    return functools.partial(function.__globals__.get, name)


def _imported(statement: ast.stmt, name: str) -> Callable[[], object] | None:
    """Returns a function that gives what the statement imports under that name, if it does."""
    if isinstance(statement, ast.Import):
        for alias in reversed(statement.names):
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            if (alias.asname or module) == name:
                return functools.partial(sys.modules.get, module)
    elif isinstance(statement, ast.ImportFrom):
        members = {alias.asname or alias.name: alias.name for alias in statement.names}
        module = "" if statement.level else statement.module or ""
        if name in members:
            return lambda: _stored_attribute(sys.modules.get(module), members[name])
    return None


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _argument(call: _Call, name: str, guards: Guards) -> object:
    """Returns the value with which a parameter starts, or None for any other variable."""
    function, code = call.function, call.function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = guards.attribute(function, "__defaults__") or ()
    values = dict(zip(reversed(positional), reversed(defaults), strict=False))
    if (keyword_defaults := guards.attribute(function, "__kwdefaults__")) is not None:
        guards.contents(keyword_defaults)
        values |= keyword_defaults
    if (
        name
        in code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    ):
        values |= call.options
    return (values | dict(zip(positional, (*call.arguments, None), strict=False))).get(name)


def _stored_attribute(owner: Any, name: str) -> object:
    """Returns an attribute that is only stored, and None for one that code would compute."""
    kind = type(owner)
    if kind is types.ModuleType:
        return vars(owner).get(name)
    if kind is type:
        found = _class_attribute(owner, name)
    elif _class_attribute(kind, "__getattribute__") not in _PLAIN_LOOK_UPS:
        return None
    elif type(found := _class_attribute(kind, name)) is types.MemberDescriptorType:
        return getattr(owner, name, None) if not hasattr(kind, "__getattr__") else None
    elif inspect.isdatadescriptor(found):
        return None
    elif kind.__dictoffset__ and name in vars(owner):
        return vars(owner)[name]
    elif type(found) is types.FunctionType:  # which becomes a method
        return None
    if type(found) is staticmethod:
        return found.__func__
    return (
        found if type(found) is types.FunctionType or not hasattr(type(found), "__get__") else None
    )


def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
