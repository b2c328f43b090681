"""Readers turn the indices of a batch into its columns. `protocol` says how."""
