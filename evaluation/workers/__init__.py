"""Playing episodes on several cores.

- `job`: what to play. The same `Job` runs in this process, in a worker, or on Ray.
- `pool`: hands tasks to workers, retries what a dead one dropped, and times out what hangs.
- `process`: one worker process, from both of its ends.

Nothing is imported here, so that a new worker can listen before it has loaded onnx.
"""
