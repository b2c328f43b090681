"""``state_dict`` and ``load_state_dict``.

A `Progress` follows an iterator, and counts only what the loop has received. The sampler's order is
not stored: `Order` notes the random states from which it came, and draws it again. Each worker has
a `Recorder`, which sends its dataset's state and its random state along with the batches.
"""
