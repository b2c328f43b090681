"""Reads columns from Arrow memory. Imported only when a table is met, since it needs pyarrow."""
