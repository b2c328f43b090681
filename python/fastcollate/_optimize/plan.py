"""Chooses a faster dataset and collate function for a loader, and puts those choices into words.

The choices for the dataset are its readers. Each has guards, and is chosen again when one fails.
`Plan.explanation` asks those very readers, so it cannot disagree with what runs.
"""

from collections.abc import Callable
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import IterableDataset

from .. import _integrations
from .._collate.api import DefaultCollate
from .._collate.default_first import obstacle_in
from .._collate.intercepting import Intercepting
from .._collate.replacement import Replacement
from .._collate.request import is_ours, request_for
from .._collate.stand_in import name_of
from .._errors import Declined
from .._memory.stores import Store
from .._readers import resolver
from .._readers.leaves import NEEDS_SAMPLES, LeafReaders
from .._readers.protocol import Finding, OwnDataset
from .._user_code.collating import UserCollate
from .proxy import Proxy, find_reader, proxy_of

_CollateFunction = Callable[[Any], Any]
_AS_COLLATE = "Express the collate function as a fastcollate.Collate, which needs no samples."
_WORKERS = (
    "If nothing in the dataset or the collate function draws random numbers, fastcollate.tune("
    "loader) finds the best worker count. Another count would change such draws."
)


def _choose_collate_fn(function: _CollateFunction) -> tuple[_CollateFunction, list[Finding]]:
    if isinstance(function, Intercepting):
        return function, _findings_in_user_function(function)
    if is_ours(function):
        return function, [Finding(True, "it is native already")]
    if function is torch_data.default_convert:
        return function, [Finding(False, "with batch_size=None there is nothing to collate")]
    if function is torch_data.default_collate:
        return DefaultCollate(), [Finding(True, "it is replaced, and copies as fastcollate.stack")]
    found = _integrations.replacement_for(function)
    if isinstance(found, Replacement):
        return found, [Finding(True, "it is replaced by a native one, with the same result")]
    user_collate = UserCollate(function)
    obstacle = found or obstacle_in(user_collate)
    stand_in = Intercepting(function) if obstacle else user_collate
    return stand_in, _findings_in_user_function(stand_in, obstacle)


def _findings_in_user_function(stand_in: Intercepting, obstacle: str = "") -> list[Finding]:
    if isinstance(stand_in, UserCollate) and not (obstacle := obstacle_in(stand_in)):
        return [
            Finding(True, "it begins with default_collate, whose batch is built in place"),
            Finding(False, "the rest runs as it is, but for its large copies"),
        ]
    calls = "torch.stack, torch.cat, pad_sequence and default_collate"
    because = f", because {obstacle}" if obstacle else ""
    return [
        Finding(True, f"its large {calls} calls are copied natively, for as long as that pays"),
        Finding(False, f"the rest runs as it is{because}", _AS_COLLATE),
    ]


def _inside_subsets(dataset: object) -> object:
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    return dataset


class Plan:
    """Says how a loader's batches are to be made. Making one loads nothing and draws nothing.

    Attributes:
        dataset: The dataset to load from. It is the loader's own, or a proxy of that.
        collate_fn: The collate function to use.
    """

    def __init__(self, loader: torch_data.DataLoader[Any]) -> None:
        self._loader, self.dataset = loader, loader.dataset
        self.collate_fn, self._collate_findings = _choose_collate_fn(loader.collate_fn)
        self._obstacle: Finding | None = None
        if isinstance(dataset := loader.dataset, Proxy):
            self._readers = dataset.__readers__
        else:
            self._readers = LeafReaders(dataset, find_reader)
        if isinstance(dataset, IterableDataset):
            self._obstacle = Finding(False, "a stream gives its samples one by one")
        elif loader.batch_sampler is None or getattr(loader, "split_batches", False):
            self._obstacle = Finding(False, "the loader does not ask it for whole batches")
        else:
            obstacles = map(self._obstacle_in, resolver.leaves(self._readers.dataset))
            self._obstacle = next(filter(None, obstacles), None)
        if self._obstacle is None and not isinstance(dataset, (Proxy, OwnDataset)):
            self.dataset = proxy_of(dataset, self._readers)

    def _obstacle_in(self, leaf: object) -> Finding | None:
        """Returns why the leaf's own code has to load its samples, or None if it need not."""
        try:
            reader = self._readers.reader_of(leaf)
        except Declined as declined:
            is_ours_already = isinstance(self._loader.dataset, OwnDataset)
            return Finding(False, str(declined), "" if is_ours_already else declined.advice)
        if reader.runs_users_code and isinstance(_inside_subsets(self._loader.dataset), OwnDataset):
            return Finding(False, "its own code makes each sample")
        if reader.makes_samples or is_ours(self.collate_fn):
            return None
        return Finding(False, NEEDS_SAMPLES, _AS_COLLATE)

    def _dataset_findings(self) -> list[Finding]:
        if self._obstacle is not None:
            return [self._obstacle]
        readers = list(map(self._readers.reader_of, resolver.leaves(self._readers.dataset)))
        # In a concatenation with one of these, every member is read through its own code.
        readers = [reader for reader in readers if reader.runs_users_code] or readers
        request = request_for(self.collate_fn, even_if_watched=True)
        findings = (each for reader in readers for each in reader.findings_for(request))
        return list(dict.fromkeys(findings))

    def standalone_dataset(self) -> object | None:
        """Returns the dataset for a loader that is not ours, or None if that would gain nothing."""
        if self._obstacle is not None:
            return None
        is_proxy = isinstance(self.dataset, Proxy)
        return self.dataset if is_proxy else proxy_of(self.dataset, self._readers)

    @property
    def can_cache(self) -> bool:
        """Whether the batches are read through a proxy, which is what holds a cache."""
        return self._obstacle is None and isinstance(self.dataset, Proxy)

    def use_cache(self, store: Store) -> None:
        """Gives the plan a new proxy, which keeps decoded images in that store."""
        self.dataset = proxy_of(self._readers.dataset, self._readers, store)

    def cache_advice(self) -> list[str]:
        """Returns what a cache would take, for each of the datasets that would gain from one."""
        if not (self.can_cache and isinstance(self.dataset, Proxy)) or self.dataset.__store__:
            return []
        readers = map(self._readers.reader_of, resolver.leaves(self._readers.dataset))
        return list(dict.fromkeys(filter(None, (each.cache_advice() for each in readers))))[:3]

    def dataset_explanation(self) -> str:
        """Returns the first part of `explanation`."""
        heading = f"dataset: {type(self._loader.dataset).__name__}"
        lines = (f"  cache: {each}" for each in self.cache_advice())
        return "\n".join([_explained(heading, self._dataset_findings()), *lines])

    def parts_explanation(self) -> str:
        """Returns what `explanation` says of the dataset and the collate function."""
        heading = f"collate_fn: {name_of(self._loader.collate_fn)}"
        return f"{self.dataset_explanation()}\n{_explained(heading, self._collate_findings)}"

    def explanation(self) -> str:
        """Returns for each part what runs natively, what does not, and what would gain most."""
        loader = "loader: a fastcollate.DataLoader with the same arguments and sampler"
        return f"{self.parts_explanation()}\n{loader}\n  to gain most: {_WORKERS}"


def _explained(heading: str, findings: list[Finding]) -> str:
    lines = [f"  {'' if each.is_native else 'not '}native: {each.text}." for each in findings]
    advice = [f"  to gain most: {each.advice}" for each in findings if each.advice]
    return "\n".join([heading, *lines, *advice[:1]])
