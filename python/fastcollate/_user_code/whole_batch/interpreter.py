"""Walks a function's syntax tree once for a whole batch."""

import ast
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..._errors import Declined
from ..source import place_of, source_of
from . import access, builtin, objects
from .numbers import for_each
from .objects import ABSENT
from .operations import BY_IDENTITY, OPERATIONS, apply, require_unpatched
from .values import (
    PLAIN_TYPES,
    MadeDict,
    MadeList,
    MadeTuple,
    NotListed,
    Rows,
    require,
)

_DEEPEST = 12  # calls
_MOST_FUNCTIONS = 1024
_UNUSUAL = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Is: "is",
    ast.IsNot: "is",
    ast.In: "in",
    ast.NotIn: "in",
}
_NAMED_TYPES = type, types.FunctionType, types.BuiltinFunctionType, types.MethodType
_NO_OPTIONS: dict[str, Any] = {}


class _Function(NamedTuple):
    """What is known of a code object."""

    code: types.CodeType  # which keeps its id its own
    body: list[ast.stmt]
    local_names: frozenset[str]
    positional: tuple[str, ...]


_functions: dict[int, _Function] = {}


def _read(function: types.FunctionType, code: types.CodeType) -> _Function:
    if code.co_flags & _UNUSUAL:
        raise NotListed(f"{code.co_name} is a generator, or takes *args or **kwargs")
    definition = source_of(function).definition
    if isinstance(definition, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(definition.body), definition)]
    else:
        body = definition.body
    for node in (each for statement in body for each in ast.walk(statement)):
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        if name.startswith("__") and not name.endswith("__"):
            raise NotListed(f"{name} is a private name ({place_of(code, node)})")
    names = frozenset((*code.co_varnames, *code.co_cellvars))
    return _Function(code, body, names, code.co_varnames[: code.co_argcount])


class Evaluation:
    """One batch's way through the user's functions.

    Attributes:
        has_branched: Whether a condition has chosen the way, so that another batch's may differ.
        place: The file and line at which it declined.
    """

    __slots__ = "depth", "has_branched", "package", "place"

    def __init__(self, package: str) -> None:
        self.package, self.depth, self.has_branched, self.place = package, 0, False, ""

    def call(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Returns the result of any callable."""
        if (operation := BY_IDENTITY.get(id(function))) is not None:
            if function is len and len(arguments) == 1 and not options:
                own = objects.class_attribute(type(arguments[0]), "__len__")
                if objects.is_followed(own, self.package):
                    count = self.run(own, arguments, options)
                    require(type(count) is int and 0 <= count < 2**63)
                    return count
            return apply(operation, arguments, options)
        callee = function
        if type(function) is types.MethodType:
            callee, arguments = function.__func__, (function.__self__, *arguments)
        elif type(function) is not types.FunctionType:
            callee = objects.class_attribute(type(function), "__call__")
            arguments = function, *arguments
        if not objects.is_followed(callee, self.package):
            is_named = issubclass(type(function), _NAMED_TYPES)
            name = function.__name__ if is_named else f"a {type(function).__name__}"
            raise NotListed(f"it calls {name}, which is not evaluated for a whole batch")
        return self.run(callee, arguments, options)

    def run(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Returns the result of a Python function."""
        code = function.__code__
        if (known := _functions.get(id(code))) is None:
            if len(_functions) >= _MOST_FUNCTIONS:
                _functions.clear()
            known = _functions[id(code)] = _read(function, code)
        if options or len(arguments) != len(known.positional) or function.__kwdefaults__:
            variables = _bind(function, known.positional, arguments, options)
        else:
            require(not code.co_kwonlyargcount)
            variables = dict(zip(known.positional, arguments, strict=True))
        if self.depth >= _DEEPEST:
            raise NotListed("its calls are nested too deeply")
        self.depth += 1
        result = _Frame(self, function, known, variables).block(known.body)
        self.depth -= 1
        return None if result is ABSENT else result


def _bind(
    function: Any, names: tuple[str, ...], arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any]:
    code = function.__code__
    every = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    variables = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    variables |= function.__kwdefaults__ or {}
    variables |= dict(zip(names, arguments, strict=False)) | options
    by_name = set(every[max(len(arguments), code.co_posonlyargcount) :])
    if len(arguments) > len(names) or not options.keys() <= by_name or len(variables) < len(every):
        raise Declined(f"the arguments do not fit {code.co_name}")
    return variables


class _Frame:
    """One call of a function. It has a method for each kind of node that may be evaluated."""

    __slots__ = "evaluation", "function", "known", "variables"

    def __init__(
        self, evaluation: Evaluation, function: Any, known: _Function, variables: dict[str, Any]
    ) -> None:
        self.evaluation, self.function = evaluation, function
        self.known, self.variables = known, variables

    def value(self, node: Any) -> Any:
        """Returns an expression's value, or what a statement returns, which may be `ABSENT`."""
        try:
            return _HANDLERS.get(type(node), _Frame.unlisted)(self, node)
        except Declined:
            if not self.evaluation.place:
                self.evaluation.place = place_of(self.function.__code__, node)
            raise

    def unlisted(self, node: Any) -> Any:
        text = ast.unparse(node).partition("\n")[0]
        shown = text if len(text) <= 50 else f"{text[:47]}..."
        raise NotListed(f"`{shown}` is not evaluated for a whole batch")

    def block(self, statements: list[ast.stmt]) -> Any:
        for statement in statements:
            if (result := self.value(statement)) is not ABSENT:
                return result
        return ABSENT

    def holds(self, node: ast.expr) -> bool:
        answer = builtin.truth(self.value(node))
        self.evaluation.has_branched = True
        return answer

    def store(self, target: ast.expr, value: Any) -> None:
        if type(target) is ast.Name and target.id in self.known.local_names:
            self.variables[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            items = builtin.items_of(value)
            require(len(items) == len(target.elts))
            for each, item in zip(target.elts, items, strict=True):
                self.store(each, item)
        elif type(target) is ast.Subscript and type(made := self.value(target.value)) is MadeDict:
            made[self.key(target.slice)] = value
        else:
            raise NotListed(f"it assigns to `{ast.unparse(target)}`")

    def key(self, node: ast.expr) -> Any:
        key = self.value(node)
        require(type(key) in (str, int))
        return key

    def operate(self, node: Any, operator: ast.AST, left: Any, right: Any) -> Any:
        if (name := _OPERATORS.get(type(operator))) is None:
            return self.unlisted(node)
        if type(left) is torch.Tensor or (type(left) is Rows and left.kind == "tensor"):
            require_unpatched(f"__{name}__")
        return apply(OPERATIONS[name], (left, right), _NO_OPTIONS)

    def on_Return(self, node: ast.Return) -> Any:
        return node.value and self.value(node.value)

    def on_Expr(self, node: ast.Expr) -> Any:
        self.value(node.value)
        return ABSENT

    def on_Pass(self, node: ast.Pass) -> Any:
        return ABSENT

    def on_Assign(self, node: ast.Assign) -> Any:
        value = self.value(node.value)
        for target in node.targets:
            self.store(target, value)
        return ABSENT

    def on_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None or not node.simple:
            return self.unlisted(node)
        self.store(node.target, self.value(node.value))
        return ABSENT

    def on_AugAssign(self, node: ast.AugAssign) -> Any:
        if type(node.target) is not ast.Name:
            raise NotListed(f"it changes `{ast.unparse(node.target)}`")
        left = self.value(node.target)
        if builtin.type_of(left) not in PLAIN_TYPES:
            raise NotListed(f"it changes `{node.target.id}` in place")
        self.store(node.target, self.operate(node, node.op, left, self.value(node.value)))
        return ABSENT

    def on_If(self, node: ast.If) -> Any:
        return self.block(node.body if self.holds(node.test) else node.orelse)

    def on_Assert(self, node: ast.Assert) -> Any:
        if __debug__ and not builtin.truth(self.value(node.test)):
            raise Declined("an assertion fails")
        return ABSENT

    def on_For(self, node: ast.For) -> Any:
        self.evaluation.has_branched = True
        for item in builtin.loop_over(self.value(node.iter)):
            self.store(node.target, item)
            if (result := self.block(node.body)) is not ABSENT:
                return result
        return self.block(node.orelse)

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        name, function = node.id, self.function
        if (found := self.variables.get(name, ABSENT)) is not ABSENT:
            return found
        if name in (free := function.__code__.co_freevars):
            try:
                return function.__closure__[free.index(name)].cell_contents
            except ValueError:
                pass
        elif name not in self.known.local_names and type(function.__globals__) is dict:
            found = function.__globals__.get(name, function.__builtins__.get(name, ABSENT))
        if found is ABSENT:
            raise Declined(f"{name} is not defined")
        return found

    def on_Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.value(node.value), node.attr)

    def attribute(self, owner: Any, name: str) -> Any:
        found = access.attribute(owner, name)
        if type(found) is property and type(owner) is not types.ModuleType:
            return self.evaluation.call(found.fget, (owner,), _NO_OPTIONS)
        return found

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.value(node.value), self.value(node.slice)
        if (found := access.subscript(owner, key)) is not ABSENT:
            return found
        method = objects.class_attribute(type(owner), "__getitem__")
        if not objects.is_followed(method, self.evaluation.package):
            raise Declined(f"it indexes a {type(owner).__name__}")
        return self.evaluation.run(method, (owner, key), _NO_OPTIONS)

    def on_Slice(self, node: ast.Slice) -> slice:
        lower, upper, step = node.lower, node.upper, node.step
        value = self.value
        return slice(lower and value(lower), upper and value(upper), step and value(step))

    def on_Call(self, node: ast.Call) -> Any:
        callee, found = node.func, None
        if type(callee) is ast.Attribute:
            owner = self.value(callee.value)
            if type(owner) is types.ModuleType or not (found := access.method(owner, callee.attr)):
                function = self.attribute(owner, callee.attr)
        else:
            function = self.value(callee)
        is_collected = not found and (function is tuple or function is list)
        if is_collected and len(node.args) == 1 and type(node.args[0]) is ast.GeneratorExp:
            arguments: tuple[Any, ...] = (self.on_ListComp(node.args[0]),)
        else:
            arguments = tuple(map(self.value, node.args))
        options = {}
        for keyword in node.keywords:
            options[keyword.arg or self.unlisted(node)] = self.value(keyword.value)
        if found:
            return apply(found[0], (found[1], *arguments), options)
        if function is super and not options:
            return self.super_of(arguments)
        return self.evaluation.call(function, arguments, options)

    def super_of(self, arguments: tuple[Any, ...]) -> objects.Super:
        if not arguments and self.known.positional:
            arguments = tuple(
                self.on_Name(ast.Name(n)) for n in ("__class__", self.known.positional[0])
            )
        require(len(arguments) == 2 and any(arguments[0] is c for c in type(arguments[1]).__mro__))
        return objects.Super(*arguments)

    def on_BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node, node.op, self.value(node.left), self.value(node.right))

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if type(node.op) is ast.Not:
            return not builtin.truth(self.value(node.operand))
        if type(node.op) is not ast.USub:
            return self.unlisted(node)
        return apply(OPERATIONS["neg"], (self.value(node.operand),), _NO_OPTIONS)

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        self.evaluation.has_branched = True
        for operand in node.values[:-1]:
            if builtin.truth(value := self.value(operand)) is (type(node.op) is ast.Or):
                return value
        return self.value(node.values[-1])

    def on_Compare(self, node: ast.Compare) -> bool:
        left = self.value(node.left)
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value(operand)
            if self.operate(node, operator, left, right) is (
                type(operator) in (ast.IsNot, ast.NotIn)
            ):
                return False
            left = right
        return True

    def on_IfExp(self, node: ast.IfExp) -> Any:
        return self.value(node.body if self.holds(node.test) else node.orelse)

    def on_Tuple(self, node: ast.Tuple) -> MadeTuple:
        return MadeTuple(map(self.value, node.elts))

    def on_List(self, node: ast.List) -> MadeList:
        return MadeList(map(self.value, node.elts))

    def on_Dict(self, node: ast.Dict) -> MadeDict:
        made = MadeDict()
        for key, value in zip(node.keys, node.values, strict=True):
            name = self.key(key or self.unlisted(node))
            made[name] = self.value(value)
        return made

    def rounds(self, node: Any) -> Iterator["_Frame"]:
        """Yields a comprehension's own scope, once for each of its items."""
        loop = node.generators[0]
        if len(node.generators) > 1 or loop.is_async:
            self.unlisted(node)
        targets = loop.target.elts if type(loop.target) is ast.Tuple else [loop.target]
        names = {each.id if type(each) is ast.Name else self.unlisted(node) for each in targets}
        known = self.known._replace(local_names=self.known.local_names | names)
        inner = _Frame(self.evaluation, self.function, known, self.variables.copy())
        for item in builtin.loop_over(self.value(loop.iter)):
            inner.store(loop.target, item)
            if all(map(inner.holds, loop.ifs)):
                yield inner

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> MadeList:
        return MadeList([inner.value(node.elt) for inner in self.rounds(node)])

    def on_DictComp(self, node: ast.DictComp) -> MadeDict:
        return MadeDict({each.key(node.key): each.value(node.value) for each in self.rounds(node)})

    def on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = list(map(self.value, node.values))
        return for_each(("{}" * len(parts)).format, *parts) if parts else ""

    def on_FormattedValue(self, node: ast.FormattedValue) -> Any:
        if node.conversion != -1:
            return self.unlisted(node)
        value = self.value(node.value)
        return for_each(format, value, self.value(node.format_spec) if node.format_spec else "")


_HANDLERS: dict[type, Callable[[_Frame, Any], Any]] = {
    getattr(ast, name.removeprefix("on_")): handler
    for name, handler in vars(_Frame).items()
    if name.startswith("on_")
}
