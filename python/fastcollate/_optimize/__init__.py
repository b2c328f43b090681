"""Decides how `optimize` makes a loader's batches, and explains that."""
