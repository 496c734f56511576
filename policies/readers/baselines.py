"""Telling a baseline, which can be played but holds no graph, from a model."""

import os
import re

from policyrunner.policies.readers.live import is_live

RANDOM = "random"
_FUNCTION = re.compile(r"(\w+(\.\w+)*|.+\.py):\w+")  # the path of a script is then told its module's name


def names_baseline(text: str) -> bool:
    """Whether it is "random" or `module:function`. A file of that name comes first."""
    return text == RANDOM or bool(_FUNCTION.fullmatch(text))


def is_baseline(policy: object) -> bool:
    """Whether it is a function, or names a baseline and no file."""
    if isinstance(policy, str):
        return names_baseline(policy) and not os.path.lexists(policy)
    return callable(policy) and not isinstance(policy, type) and not is_live(policy)


def why_no_model(baseline: object) -> str:
    """The message for a baseline where a model is needed."""
    only = "can only be played, as by eval, compare or a sweep"
    if isinstance(baseline, str):
        what = "random play" if baseline == RANDOM else "a function"
        return f"{baseline}: no file has this name, and {what} {only}; give a model, such as an ONNX file"
    kind = type(baseline).__name__
    return (
        f"{getattr(baseline, '__name__', kind)}: a function {only}. This needs a model, not a {kind}; "
        "save it, or export it to ONNX (docs/exporters)"
    )
