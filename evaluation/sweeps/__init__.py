"""Many checkpoints, envs and machines, into a database that lets a sweep resume.

In the order in which `sweep` calls them:

- `plan` reads the TOML file, and `patterns` the paths in it.
- `crossing` checks the plan and makes its entries, each a model in an env.
- `entries` fingerprints each one and sees that it fits.
- `racing` drops entries early, and `standings` ranks them.
"""
