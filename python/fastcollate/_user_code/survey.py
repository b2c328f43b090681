"""Says what will be redirected in a dataset's code, for ``explain``. It runs none of that code."""

import ast
import contextlib
import functools
import inspect
import types
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from .._errors import Declined
from .._images.cache_size import cache_advice
from .._images.kinds import Kind, Pillow
from .._images.pipeline import Pipeline
from .._images.rehearsal import Rehearsal
from .._readers.images import step_findings
from .._readers.protocol import Finding
from .callees import Callees
from .dispatcher import special_method
from .pending import MEASURING_METHODS, RECORDED_METHODS, Role
from .rewriting import body_of, operand_of
from .source import place_of, source_of
from .tensor_methods import MEASURES

_UNKNOWN = object()
_MEASURES = "size", "width", "height", "mode", "shape", "ndim", "dtype", "format"


class _Scope(NamedTuple):
    """What is known of one function's names, at the place that a walk has reached."""

    code: types.CodeType
    names: dict[str, object]
    owner: object  # its ``self``
    images: set[str]  # the variables that may hold a pending image


def function_of(step: Any) -> types.FunctionType | None:
    """Returns the Python function that calling an object runs."""
    while type(step) in (functools.partial, types.MethodType):
        step = step.func if type(step) is functools.partial else step.__func__
    if type(step) is not types.FunctionType:
        name = "forward" if isinstance(step, torch.nn.Module) else "__call__"
        step = special_method(type(step), name)
    return step if type(step) is types.FunctionType else None


class _Survey:
    """Walks through a function, and through those that it can be seen to call."""

    def __init__(self, callees: Callees) -> None:
        self._callees, self._seen = callees, set[tuple[int, int]]()
        self.openings: list[str] = []  # places
        self.opens_files = False
        self.pipelines: list[Pipeline] = []
        self.recordings: list[str] = []  # the places of all calls that record
        self.obstacles: list[str] = []
        self.needs_for_pixels: list[str] = []  # places

    def visit(self, function: types.FunctionType, owner: object, takes_image: bool = False) -> bool:
        """Returns whether the function is followed. With `takes_image`, its argument is one."""
        if (followed := self._callees.followed(function)) is None:
            return False
        if isinstance(rewritten := followed.rewritten(function), str):
            self.obstacles.append(rewritten)
            return False
        if (key := (id(function), id(owner))) in self._seen:
            return True
        self._seen.add(key)
        definition, code = source_of(function).definition, function.__code__
        names = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                names[name] = cell.cell_contents
        names |= dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN)
        parameters = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
        if owner is not None and parameters:
            names[parameters.pop(0)] = owner
        scope = _Scope(code, names, owner, set(parameters[:takes_image]))
        for part in body_of(definition):
            self._walk(part, scope)
        return True

    def _walk(self, node: ast.AST, scope: _Scope) -> bool:
        """Visits a node in the order of its evaluation. Returns whether it may give an image."""
        if isinstance(node, ast.Name):
            return node.id in scope.images
        if isinstance(node, ast.Call):
            return self._walk_call(node, scope)
        if (operand := operand_of(node)) is not None:
            return self._walk(operand, scope)
        if isinstance(node, ast.withitem | ast.Assign):
            value, *targets = (
                (node.context_expr, node.optional_vars)
                if isinstance(node, ast.withitem)
                else (node.value, *node.targets)
            )
            is_image = self._walk(value, scope)
            for target in filter(None, targets):
                first = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
                if isinstance(first, ast.Name):
                    (scope.images.add if is_image else scope.images.discard)(first.id)
                elif self._walk(target, scope) or (is_image and isinstance(first, ast.Attribute)):
                    self.needs_for_pixels.append(place_of(scope.code, target))
            return False
        if isinstance(node, ast.Subscript):
            inner = _value_of(node.value, scope.names, scope.owner)
            method = special_method(type(inner), "__getitem__")
            if isinstance(inner, Dataset) and type(method) is types.FunctionType:
                before = len(self.openings)
                return self.visit(method, inner) and len(self.openings) > before
        has_image = sum(self._walk(child, scope) for child in ast.iter_child_nodes(node)) > 0
        if isinstance(node, ast.Attribute) and node.attr in _MEASURES:
            return False
        is_use = isinstance(node, ast.Attribute | ast.BinOp | ast.UnaryOp | ast.AugAssign)
        if has_image and (is_use or (isinstance(node, ast.Subscript) and _is_sliced(node))):
            self.needs_for_pixels.append(place_of(scope.code, node))
            return False
        return (
            has_image
            and isinstance(node, ast.expr | ast.keyword)
            and not isinstance(node, ast.Compare)
        )

    def _walk_call(self, node: ast.Call, scope: _Scope) -> bool:
        place, method = place_of(scope.code, node), node.func
        is_method = isinstance(method, ast.Attribute) and self._walk(method.value, scope)
        gets_image = sum(self._walk(each, scope) for each in (*node.args, *node.keywords)) > 0
        name = getattr(method, "attr", getattr(method, "id", ""))
        if is_method and name in MEASURING_METHODS | MEASURES:
            return False
        if is_method and name in (*RECORDED_METHODS, "enhance", "float"):
            return True
        if isinstance(method, ast.Name) and name in ("dict", "list", "tuple"):
            return gets_image
        gives_image = (
            None
            if is_method
            else self.visit_callee(_value_of(method, scope.names, scope.owner), place, gets_image)
        )
        if (
            gives_image is None
            and (gets_image or is_method)
            and name not in ("isinstance", "append")
        ):
            self.needs_for_pixels.append(place)
        return bool(gives_image)

    def visit_callee(self, callee: Any, place: str, gets_image: bool) -> bool | None:
        """Returns whether the call may give an image, or None if its arguments have to be real."""
        if isinstance(callee, type):
            return gets_image if callee.__module__ == "PIL.ImageEnhance" else None
        if callee is _UNKNOWN or not callable(callee):
            return None
        twin = self._callees.twin(callee) if type(callee) is types.FunctionType else None
        if twin is not None:
            self.opens_files |= callee.__name__ in ("open", "pil_loader")
            if twin.role is not Role.MEASURES:
                (self.openings if twin.role is Role.OPENS else self.recordings).append(place)
            return twin.role is not Role.MEASURES
        if (pipeline := self._callees.pipeline(callee)) is not None:
            self.pipelines.append(pipeline)
            self.recordings.append(place)
            return True
        owner = None if type(callee) is types.FunctionType else getattr(callee, "__self__", callee)
        function, before = function_of(callee), len(self.openings)
        if function is None or not self.visit(function, owner, gets_image):
            return None
        return gets_image or len(self.openings) > before


def _is_sliced(node: ast.Subscript) -> bool:
    return isinstance(node.slice, ast.Slice | ast.Tuple)


def _value_of(node: ast.expr, names: dict[str, object], owner: object) -> Any:
    """Returns what a name or a chain of attributes stands for just now. No property is read."""
    if isinstance(node, ast.Name):
        return names.get(node.id, _UNKNOWN)
    if not isinstance(node, ast.Attribute):
        return _UNKNOWN
    if ast.unparse(node.value).startswith("super(") and "__class__" in names:
        bases = type(owner).__mro__
        later = bases[bases.index(names["__class__"]) + 1 :] if names["__class__"] in bases else ()
        value = next((vars(each)[node.attr] for each in later if node.attr in vars(each)), _UNKNOWN)
        parent = owner
    else:
        parent = _value_of(node.value, names, owner)
        value = inspect.getattr_static(parent, node.attr, _UNKNOWN)
    is_own = isinstance(parent, type) or node.attr in getattr(parent, "__dict__", ())
    if type(value) is types.FunctionType and not is_own:
        return types.MethodType(value, parent)
    return value.__func__ if isinstance(value, staticmethod) else value


def first_need_for_pixels(step: object, callees: Callees) -> str:
    """Returns where a step of the user's own can be seen to need real pixels, or else ""."""
    found = _Survey(callees)
    if found.visit_callee(step, "", gets_image=True) is None:
        return "is not a step that we know"
    causes = [f"needs the pixels at {place}" for place in found.needs_for_pixels]
    for pipeline in found.pipelines:
        causes += (f"calls {each}" for each in Rehearsal(pipeline, Kind(Pillow, 3)).unrecorded)
    return "".join(causes[:1])


def survey(method: types.FunctionType, dataset: object, callees: Callees) -> list[Finding]:
    """Returns the findings for the images that a dataset's method opens and transforms."""
    found = _Survey(callees)
    with contextlib.suppress(Declined):
        found.visit(method, dataset)
    findings = [Finding(False, "its own code makes each sample")]
    if found.openings and found.recordings:
        text = f"its JPEGs are decoded ({found.openings[0]}). Pillow decodes any other file"
        findings.append(Finding(True, text))
    elif found.openings:
        text = f"Pillow decodes its images ({found.openings[0]}) for code that we do not know"
        findings.append(Finding(False, text))
    for pipeline in found.pipelines:
        findings += step_findings(pipeline, Kind(Pillow, 3))
    for place in found.needs_for_pixels[:1]:
        findings.append(Finding(False, f"its images go one by one: it needs the pixels at {place}"))
    findings += (Finding(False, f"calls are not followed: {each}") for each in found.obstacles)
    return list(dict.fromkeys(findings))


def advice_on_caching(method: types.FunctionType, dataset: object, callees: Callees) -> str:
    """Returns what ``cache=`` would take, if the method is seen to open and transform images."""
    found = _Survey(callees)
    with contextlib.suppress(Declined):
        found.visit(method, dataset)
    if not (found.opens_files and found.recordings):
        return ""
    count = len(dataset) if isinstance(dataset, Sized) else 0
    return cache_advice(
        found.pipelines[0] if len(found.recordings) == len(found.pipelines) == 1 else None, count
    )
