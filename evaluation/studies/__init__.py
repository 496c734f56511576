"""A study is many jobs on shared seeds, played into a database from which it can resume.

A sweep, a comparison, a test of robustness and a tournament each list their entries, and read the rows.

- `store` keeps the entries and their episodes, under what `fingerprints` makes of each job.
- `runner` plays the episodes that the store lacks.
- `cases` does all of that for jobs that are ready in this process.
"""
