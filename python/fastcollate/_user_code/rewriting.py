"""Compiles a copy of a function in which every call and subscript asks a dispatcher first.

``f(x)`` becomes ``dispatcher.call(f, x)()``. The dispatcher only chooses what to call, so the call
is still made from the user's frame, at the user's line.

A call may give a *pending* value in place of an image. Such a value may be *held*: by a local
variable, by a list, tuple or dict that this code has just built, as an argument, or as the result.
Every other use of an expression that could be pending goes through ``dispatcher.real`` first. So
neither the user's code nor any other ever sees one.
"""

import ast
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from .._errors import Declined
from .source import Definition, FunctionSource, place_of

_Node = TypeVar("_Node", bound=ast.AST)
_DISPATCHER = "<fastcollate's dispatcher>"  # a constant, which is swapped for it after compiling
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_LOCALS = {"locals", "vars", "eval", "exec", "breakpoint", "set_trace", "f_locals"}
# A recipe would be executed under other settings than those under which it was recorded.
_CHANGES_SETTINGS = {
    *("autocast", "inference_mode"),
    *("set_default_device", "set_default_dtype", "set_default_tensor_type"),
}
# These run later or elsewhere. They stay as they are, and the variables that they use hold nothing.
_INNER_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp
_MAY_BE_PENDING = (
    *(ast.Call, ast.Subscript, ast.IfExp),
    *(ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp),
)


def body_of(definition: Definition) -> list[Any]:
    return [definition.body] if isinstance(definition, ast.Lambda) else definition.body


def _parameters(definition: Definition) -> list[str]:
    given = definition.args
    return [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]


def _holding_names(definition: Definition) -> set[str]:
    """Returns the local variables that no other scope can read."""
    names, shared = set(_parameters(definition)), set[str]()
    for node in (each for part in body_of(definition) for each in ast.walk(part)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            shared.update(node.names)
        elif isinstance(node, (*_INNER_SCOPES, ast.pattern)):
            shared.update(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return names - shared


def _ask(method: str, like: ast.AST, *arguments: ast.expr, keywords: Any = ()) -> ast.Call:
    function = ast.copy_location(ast.Attribute(ast.Constant(_DISPATCHER), method, ast.Load()), like)
    return ast.copy_location(ast.Call(function, list(arguments), list(keywords)), like)


def _then_called(choice: ast.Call) -> ast.Call:
    return ast.copy_location(ast.Call(choice, [], []), choice)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_conversion(node: ast.Call) -> bool:
    """Returns whether this is ``something(...).convert("RGB")``, or the like."""
    method, arguments = node.func, node.args
    is_chained = isinstance(method, ast.Attribute) and isinstance(method.value, ast.Call)
    is_plain = len(arguments) == 1 and isinstance(arguments[0], ast.Constant) and not node.keywords
    return is_chained and is_plain and getattr(method, "attr", "") == "convert"


def operand_of(node: ast.AST) -> ast.expr | None:
    """Returns the ``x`` of ``x * 2``, ``1 - x`` and the like, or None for any other node."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub, ast.Mult, ast.Div)):
        for operand, other in (node.left, node.right), (node.right, node.left):
            if isinstance(other, ast.Constant) and type(other.value) in (int, float):
                return operand
    return None


class _Rewriter:
    """Each method returns a node's replacement, and may edit the node."""

    def __init__(self, holding: set[str]) -> None:
        self._holding = holding

    def _holds(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id in self._holding

    def _may_be_pending(self, node: ast.expr) -> bool:
        if (operand := operand_of(node)) is not None:
            return self._may_be_pending(operand)
        return self._holds(node) or isinstance(node, _MAY_BE_PENDING)

    def _through(self, method: str, node: ast.expr, *others: ast.expr) -> ast.expr:
        held = self.held(node)
        return _ask(method, node, held, *others) if self._may_be_pending(node) else held

    def real(self, node: ast.expr) -> ast.expr:
        """For a use that must get the real value."""
        return self._through("real", node)

    def _opened_up(self, node: ast.expr) -> ast.expr:
        """For a use that takes a container apart, and whose members are held."""
        return self._through("container", node)

    def _member(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            node.value = self._opened_up(node.value)
            return node
        return self.held(node)

    def _children(self, node: _Node) -> _Node:
        """Rewrites a node of which nothing is held."""

        def rewritten(child: object) -> object:
            if isinstance(child, list):
                return [each for item in child for each in flattened(item)]
            if isinstance(child, ast.expr):
                is_target = not isinstance(getattr(child, "ctx", ast.Load()), ast.Load)
                return self._children(child) if is_target else self.real(child)
            return self._children(child) if isinstance(child, ast.AST) else child

        def flattened(child: object) -> list[Any]:
            return self.statement(child) if isinstance(child, ast.stmt) else [rewritten(child)]

        if not isinstance(node, (*_INNER_SCOPES, ast.pattern)):
            for name, child in ast.iter_fields(node):
                if name != "annotation":
                    setattr(node, name, rewritten(child))
        return node

    def held(self, node: ast.expr) -> ast.expr:
        """For a use that may get a pending value."""
        match node:
            case ast.Call(func=ast.Name(id="super")):
                return self._children(node)
            case ast.Call():
                return self._call(node, "call")
            case ast.Subscript():
                return _then_called(
                    _ask("item", node, self.held(node.value), self.real(node.slice))
                )
            case ast.Attribute():
                node.value = self._through("owner", node.value, ast.Constant(node.attr))
            case ast.BinOp() if (operand := operand_of(node)) is not None:
                side = "left" if operand is node.left else "right"
                setattr(node, side, self._through("operand", operand))
            case ast.IfExp():
                node.test = self.real(node.test)
                node.body, node.orelse = self.held(node.body), self.held(node.orelse)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[other]) if _is_none(other):
                node.left = self.held(node.left)
            case ast.Tuple() | ast.List():
                node.elts = list(map(self._member, node.elts))
                return _ask("private", node, node)
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                node.values = [(self.held if key else self._opened_up)(each) for key, each in pairs]
                node.keys = [key and self.real(key) for key in node.keys]
                return _ask("private", node, node)
            case ast.ListComp() | ast.DictComp():
                return _ask("private", node, self._comprehension(node))
            case _:
                return self._children(node)
        return node

    def _call(self, node: ast.Call, method: str, *hints: ast.expr) -> ast.expr:
        callee = node.func
        if not isinstance(callee, ast.Attribute):
            callee = self.real(callee)
        elif _is_conversion(node):
            assert isinstance(callee.value, ast.Call)
            opening = self._call(callee.value, "call_to_convert", node.args[0])
            callee.value = _ask("receiver", callee, opening, ast.Constant(callee.attr))
        else:
            callee.value = self._through("receiver", callee.value, ast.Constant(callee.attr))
        for keyword in node.keywords:
            keyword.value = (self.held if keyword.arg else self._opened_up)(keyword.value)
        arguments = map(self._member, node.args)
        return _then_called(_ask(method, node, *hints, callee, *arguments, keywords=node.keywords))

    def _comprehension(self, node: ast.ListComp | ast.DictComp) -> ast.expr:
        for loop in node.generators:
            loop.iter = (self._opened_up if self._holds(loop.target) else self.real)(loop.iter)
            loop.target, loop.ifs = self._children(loop.target), list(map(self.real, loop.ifs))
        if isinstance(node, ast.ListComp):
            node.elt = self.held(node.elt)
        else:
            node.key, node.value = self.real(node.key), self.held(node.value)
        return node

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [each for statement in statements for each in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Return(value=ast.expr() as value) | ast.Expr(value=value):
                node.value = self.held(value)
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ) if self._holds(target):
                node.value = self.held(value)
            case ast.Assign(targets=[ast.Tuple(elts=targets)]) if all(map(self._holds, targets)):
                node.value = self._opened_up(node.value)
            case ast.Assign(
                targets=[
                    ast.Subscript(
                        value=ast.Name() as name, slice=ast.Constant() | ast.Name()
                    ) as item
                ]
            ) if self._holds(name):
                item.slice = self.real(item.slice)
                node.value = _ask("stored", node, self.held(node.value), name, item.slice)
                item.value = self._opened_up(name)
            case ast.AugAssign(target=ast.Name(id=name)) if name in self._holding:
                before = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
                before.value = self.real(ast.copy_location(before.value, node))
                return [ast.copy_location(before, node), self._children(node)]
            case ast.For() if self._holds(node.target):
                node.iter = self._opened_up(node.iter)
                node.body, node.orelse = self.block(node.body), self.block(node.orelse)
            case ast.With():
                for each in node.items:
                    if each.optional_vars is None or self._holds(each.optional_vars):
                        each.context_expr = self.held(each.context_expr)
                    else:
                        self._children(each)
                    each.context_expr = _ask("context", each.context_expr, each.context_expr)
                node.body = self.block(node.body)
            case _:
                self._children(node)
        return [node]


def _with_dispatcher(code: types.CodeType, dispatcher: object) -> types.CodeType:
    def swapped(constant: object) -> object:
        if isinstance(constant, types.CodeType):
            return _with_dispatcher(constant, dispatcher)
        return dispatcher if type(constant) is str and constant == _DISPATCHER else constant

    return code.replace(co_consts=tuple(map(swapped, code.co_consts)))


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the globals and attributes that the code names, also in its comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Rewritten(NamedTuple):
    """The copy of a function's code."""

    code: types.CodeType
    holds_arguments: bool  # whether it may be given pending values


def rewrite(source: FunctionSource, dispatcher: object) -> Rewritten:
    """Returns the copy, or raises `Declined` for code that could notice its pending values."""
    code, original = source.code, source.definition
    if code.co_flags & _SUSPENDS:
        raise Declined(f"{code.co_name} is a generator ({place_of(code)})")
    if names := (_SEES_LOCALS | _CHANGES_SETTINGS).intersection(_names_in(code)):
        raise Declined(f"{code.co_name} uses {min(names)} ({place_of(code)})")
    holding = _holding_names(original)

    def edit(definition: Definition) -> None:
        if isinstance(definition, ast.Lambda):
            definition.body = _Rewriter(holding).held(definition.body)
        else:
            definition.body = _Rewriter(holding).block(definition.body)

    packs = original.args.vararg or original.args.kwarg
    holds_arguments = not packs and holding.issuperset(_parameters(original))
    return Rewritten(_with_dispatcher(source.recompiled(edit), dispatcher), holds_arguments)
