"""Judging returns against those that a policy's trainer got."""

import numpy as np

import policyrunner as pr
from tests.support import corpus


def evaluate(case, episodes=None, **options):
    """Score a case of the corpus, given only its model, its env and its statistics."""
    return pr.evaluate(
        case["path"],
        case["env"],
        episodes or len(case["returns"]),
        normalize=case["statistics"],
        env_kwargs=case["env_kwargs"],
        wrappers=corpus.wrappers(case),
        **options,
    )


def miss(case, returns):
    """The error as a share of what is allowed, so up to 1 passes.

    Each return must be within 0.5% of the largest. In a chaotic env rounding alone moves an episode, so
    there the means must be within three standard errors of their difference.
    """
    golden = np.array(case["returns"][: len(returns)])
    if not case["chaotic"]:
        return float(np.abs(returns - golden).max() / (0.005 * np.abs(case["returns"]).max()))
    error = np.sqrt((returns.var(ddof=1) + golden.var(ddof=1)) / len(golden))
    return float(abs(returns.mean() - golden.mean()) / (3 * error))
