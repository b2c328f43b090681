"""Evaluates a ``__getitem__`` once for a whole batch, if it only rearranges what the dataset holds.

`interpreter` walks the function's syntax, with one of `values` in place of anything that differs
between samples. `operations` lists all that it may do. It runs none of the user's code and changes
nothing, so at any doubt it declines, and the original loads that batch. Attributes and globals are
read anew for each batch.
"""

from .reader import WholeBatchReader, not_evaluated, takes_columns

__all__ = ["WholeBatchReader", "not_evaluated", "takes_columns"]
