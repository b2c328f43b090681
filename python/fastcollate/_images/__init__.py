"""`Transform`, and the native image work. Pillow is imported only when an image needs it."""
