"""A batch under construction: its layout, its buffer, its columns and its skeleton."""
