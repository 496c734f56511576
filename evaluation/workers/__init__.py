"""Playing episodes on several cores and machines.

- `job`: what to play. The same `Job` runs in this process, in a worker, or on Ray.
- `tasks`: a job's seeds, cut into shares.
- `crew`: who plays the tasks: this process, a local `pool` of worker `process`es, or a Ray `cluster`.
- `running`: from a job and its seeds to a `Result`.
- `versions`: the releases that can change a return.

Nothing is imported here, so that a new worker can listen before it has loaded onnx.
"""
