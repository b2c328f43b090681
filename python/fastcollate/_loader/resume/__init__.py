"""Saves and restores a loader's place, for ``state_dict`` and ``load_state_dict``.

A state holds no batch and no order. It says where each source of the batches started from, and a
resumed loader runs that source forward again:

- `Variables` finds the random number generators and epoch counters that the user's objects hold.
- `Order` stands in for the sampler. It notes the variables from which an epoch's order came.
- A `Recorder` in each worker sends snapshots of that worker's dataset along with the batches. The
  loader's process keeps them in a `WorkerRecord`, with the tasks that the worker has done since.
- `Progress` counts the batches that the loop has received, whatever has been prefetched.
- `Checkpointer` belongs to the loader. It knows which loop counts, and applies a loaded state.
"""
