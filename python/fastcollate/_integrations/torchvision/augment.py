"""The AutoAugment family: its choices for the native planner, and a recorder for ``AugMix``."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..._compat import transforms
from ..._errors import Declined
from ..._guards import Guards, defining_module
from ..._images.deferred import defer, recipe_of
from ..._images.kinds import Pillow, Size
from ..._images.planner import PlannerStep, tree_of
from ..._images.recipe import LOOK_UP, Operation, Recipe, Source, Table
from ..._images.shadow import Rebinder
from ..._images.steps import Recorder, draw, snapshot
from . import twins
from .functions import functions_of

CHOOSERS = "AutoAugment", "RandAugment", "TrivialAugmentWide"
SETTINGS = (
    *("interpolation", "fill", transforms.FILL, "policies", transforms.V2_POLICIES),
    *("num_ops", "magnitude", "num_magnitude_bins", transforms.AUGMIX_BINS),
    *("severity", "mixture_width", "chain_depth", "alpha", "all_ops"),
)
_POLICY_BINS = 10
_MOST_BINS = 64
_Pick = tuple[str, float]  # an operation's name and its magnitude


class _Draws(Protocol):
    def below(self, stop: int, /) -> int: ...
    def at_most(self, probability: float, /) -> bool: ...


class _Space:
    """The operations among which a step chooses, for images of one size."""

    def __init__(self, step: Any, bins: int, size: Size) -> None:
        self.is_v2 = ".v2." in step.__module__
        if self.is_v2:
            is_whole = getattr(step, "all_ops", True)
            makers = getattr(step, transforms.V2_SPACE if is_whole else transforms.V2_PARTIAL_SPACE)
            table = {name: (make(bins, *size), signed) for name, (make, signed) in makers.items()}
        elif type(step).__name__ == "TrivialAugmentWide":
            table = getattr(step, transforms.SPACE)(bins)
        else:
            table = getattr(step, transforms.SPACE)(bins, size)
        self.names = list(table)
        self.is_signed = {name: signed for name, (_, signed) in table.items()}
        self.magnitudes = {
            name: [] if values is None or not values.ndim else list(map(float, values))
            for name, (values, _) in table.items()
        }

    def pick(self, draws: _Draws, name: str, choose_bin: Callable[[], int]) -> _Pick:
        """Draws the operation's magnitude, if it has one, and then its sign."""
        if not (magnitudes := self.magnitudes[name]):
            return name, 0.0
        magnitude = magnitudes[choose_bin()]
        negates = self.is_signed[name] and (draws.at_most(0.5) if self.is_v2 else draws.below(2))
        return name, -magnitude if negates else magnitude

    def pick_any(self, draws: _Draws, choose_bin: Callable[[], int]) -> _Pick:
        return self.pick(draws, self.names[draws.below(len(self.names))], choose_bin)


def guard_space(step: object, guards: Guards) -> None:
    """Relies on the dicts of operations that a step of v2 has, which users edit to drop some."""
    for name in transforms.V2_SPACE, transforms.V2_PARTIAL_SPACE:
        guards.contents(makers := guards.attribute(step, name, {}))
        if not all(defining_module(make).startswith("torchvision.") for make, _ in makers.values()):
            raise Declined("has magnitudes from a function of yours")


def _follow_policy(step: Any, space: _Space, draws: _Draws) -> list[_Pick]:
    policies = getattr(step, transforms.V2_POLICIES) if space.is_v2 else step.policies
    if any(len(policy) != 2 for policy in policies):
        raise Declined("has a policy of another length")
    policy, picks = policies[draws.below(len(policies))], []
    if space.is_v2:
        for name, probability, level in policy:
            if draws.at_most(probability):
                picks.append(space.pick(draws, name, functools.partial(int, level or 0)))
        return picks
    applies = [draws.at_most(probability) for _, probability, _ in policy]
    signs = [draws.below(2) for _ in policy]
    for (name, _, level), is_applied, is_positive in zip(policy, applies, signs, strict=True):
        magnitude = 0.0 if level is None else space.magnitudes[name][level]
        if is_applied:
            picks.append(
                (name, magnitude if is_positive or not space.is_signed[name] else -magnitude)
            )
    return picks


def _applying(step: Any, owner: Any, v1_function: Any) -> Callable[[object, _Pick], Any]:
    """Returns the function that does one pick. Under v2, that is a method of `owner`."""
    interpolation = step.interpolation
    if ".v2." in step.__module__:
        method, fills = getattr(owner, transforms.APPLY), snapshot(getattr(step, transforms.FILL))
        return lambda image, pick: method(image, *pick, interpolation=interpolation, fill=fills)
    fill = snapshot(step.fill)

    def apply(image: Any, pick: _Pick) -> object:
        return v1_function(image, *pick, interpolation=interpolation, fill=fill)

    return apply


def _v1_function(step: object) -> Any:
    return getattr(sys.modules[step.__module__], transforms.V1_APPLY, None)


def planner_steps(step: Any, shadow: object, table: Table, size: Size) -> list[PlannerStep]:
    """Returns the trees of all that the step may do to a PIL image of that size."""
    kind, name = table.kind, type(step).__name__
    bins = getattr(step, "num_magnitude_bins", _POLICY_BINS)
    if kind.form is not Pillow or not table.keeps_values or not 1 < bins <= _MOST_BINS:
        raise Declined("gets something other than the bytes of a PIL image")
    space, function = _Space(step, bins, size), _v1_function(step)
    apply = _applying(step, shadow, function and Rebinder(twins.substitute, Guards())(function))
    source = Source(kind, size, None, lambda: kind.noise(size))

    @functools.cache
    def operations_of(pick: _Pick) -> list[Operation]:
        recipe = recipe_of(apply(defer(Recipe(source)), pick))
        if (
            recipe is None
            or recipe.source is not source
            or any(op.cause for op in recipe.operations)
        ):
            raise Declined("has an operation without a kernel")
        return [each for each in recipe.operations if each.kernel != LOOK_UP]

    def choose(draws: _Draws) -> list[Operation]:
        if name == "AutoAugment":
            picks = _follow_policy(step, space, draws)
        elif name == "RandAugment":
            picks = [space.pick_any(draws, lambda: step.magnitude)]
        else:
            picks = [space.pick_any(draws, lambda: draws.below(bins))]
        return [operation for pick in picks for operation in operations_of(pick)]

    try:
        tree = tree_of(choose)
    except (LookupError, TypeError, ValueError):  # The step will raise it, for some image.
        raise Declined("raises an error for one of its choices") from None
    return [PlannerStep("choose", size, choice=tree)] * max(getattr(step, "num_ops", 1), 0)


def mixing_recorder(step: Any, table: Table) -> Recorder:
    """Returns the recorder of ``AugMix``. It draws, and torchvision's functions do the rest."""
    kind, functions = table.kind, functions_of(step)
    if not (kind.is_tensor or kind.form is Pillow) or (
        kind.is_subclass and ".v2." not in step.__module__
    ):
        raise Declined("gets neither a PIL image nor a tensor of its version")
    spaces = functools.lru_cache(64)(
        functools.partial(_Space, step, getattr(step, transforms.AUGMIX_BINS))
    )
    apply = _applying(step, step, _v1_function(step))
    severity, width, depth, alpha = step.severity, step.mixture_width, step.chain_depth, step.alpha

    def mix(image: Any, operation: Operation) -> object:
        own_share, shares, chains = operation.given
        original = functions.pil_to_tensor(image) if kind.form is Pillow else image
        batch = original.reshape(1, *original.shape)
        total = own_share.view(1, 1, 1, 1) * batch
        for share, chain in zip(shares, chains, strict=True):
            total.add_(share.view(1, 1, 1, 1) * functools.reduce(apply, chain, batch))
        mixed = total.reshape(original.shape).to(original.dtype)
        return (
            functions.to_pil_image(mixed) if kind.form is Pillow else mixed.as_subclass(kind.form)
        )

    def record(recipe: Recipe) -> None:
        space = spaces(recipe.size)
        ((own_share, others),) = transforms.sample_dirichlet(torch.tensor([[alpha] * 2]))
        (shares,) = transforms.sample_dirichlet(torch.tensor([[alpha] * width])) * others
        chains = []
        for _ in range(width):
            length = depth if depth > 0 else 1 + draw.below(3)
            chains.append(
                [space.pick_any(draw, lambda: draw.below(severity)) for _ in range(length)]
            )
        cause = "mixing is torch's floating-point arithmetic"
        recipe.add("", recipe.size, (), mix, cause, (own_share, shares, chains))

    try:  # so that no choice can raise later
        sample, space = torch.zeros(1, kind.channels, 9, 9, dtype=kind.dtype), spaces((9, 9))
        for name, magnitudes in space.magnitudes.items():
            for magnitude in magnitudes[:severity][-1:] or [0.0]:
                apply(sample, (name, magnitude))
    except Exception as error:
        raise Declined(f"raises {type(error).__name__} for this kind of image") from None
    return Recorder(record)
