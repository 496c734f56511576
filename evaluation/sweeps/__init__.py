"""Many checkpoints, envs and machines, into a database that lets a sweep resume.

In the order in which `sweep` calls them:

- `plan` reads the TOML file, and `patterns` the paths in it.
- `crossing` checks the plan and makes its `trials`, each a model in one of the `arenas`.
- `vetting` fingerprints each checkpoint and sees that it fits.
- `playing` fills the `store`, in this process, on workers or on Ray.
- `standings` ranks what is stored.
"""
