"""Reads the functions that users write, and runs them faster with the same results."""
