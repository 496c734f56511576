"""Databases with chosen returns, written without playing."""

from policyrunner.envs.episodes import Episode
from policyrunner.evaluation.studies.store import Entry, Store


def database(path, *rows):
    """Each row is a list of returns, from seed 0 up, and the fields of its entry."""
    entries = []
    with Store(path, create=True) as store:
        for index, (returns, fields) in enumerate(rows):
            name = fields.get("model", f"model {index}")
            usual = {
                "plan": "p",
                "model": name,
                "env": "env",
                "method": name,
                "seed": 0,
                "episodes": len(returns),
            }
            entries.append(Entry(**usual | fields, fingerprint=f"{path} {index}"))
            for seed, value in enumerate(returns):
                store.add(entries[-1].fingerprint, Episode(seed, value, 10, "terminated", value > 0))
        store.replace_entries([], entries)
    return path
