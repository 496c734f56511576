"""The corpus's robots and the bundled one: 20 s on ten seeds at 0.5 m/s, and an episode driven from C."""

import importlib.util
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import policyrunner as pr
from benchmarks.timing import Row, Skip
from tests.support import corpus, robots

_SLIPS = {
    "joint order": (r"joint_ids_map: \[[^]]*\]", f"joint_ids_map: {list(range(29))}"),
    "history layout": ("observations:\n", "observations:\n  use_gym_history: true\n"),
}


def _diagnosed(scratch: Path) -> Iterator[Row]:
    policy, mjcf, _ = robots.published("isaaclab-g1", scratch)
    right = (mjcf.parent / "params" / "deploy.yaml").read_text("utf-8")
    for cause, (pattern, planted) in _SLIPS.items():
        (settings := scratch / "planted.yaml").write_text(re.sub(pattern, planted, right), "utf-8")
        diagnosis = pr.diagnose(policy, mjcf, 3, env_kwargs={"settings": settings})
        best = diagnosis.best
        found = (
            f"{best.name}: {diagnosis.baseline.mean:.1f} to {best.result.mean:.1f}" if best else "no change"
        )
        is_named = best is not None and best.cause == cause
        yield Row(f"planted {cause} that `diagnose` names", "", is_named, 1, unit="", detail=found)


def rows() -> Iterator[Row]:
    if not corpus.ROOT.is_dir() or not importlib.util.find_spec("mujoco"):
        raise Skip("it needs the corpus, and the extra `robots`")
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        warnings.simplefilter("ignore", pr.PolicyRunnerWarning)
        cases = {name: robots.published(name, Path(scratch)) for name in robots.PUBLISHED}
        cases["pup"] = robots.POLICY, robots.MJCF, {"settings": robots.SETTINGS}
        for name, (policy, mjcf, arguments) in cases.items():
            result = pr.evaluate(policy, mjcf, 10, env_kwargs=arguments | {"command": (0.5, 0, 0)})
            speeds = result.info["forward_speed"]
            walks = [up and 0.35 <= speed <= 0.65 for up, speed in zip(result.successes, speeds, strict=True)]
            detail = f"{min(speeds):.3f} to {max(speeds):.3f} m/s, return {result.mean:.1f}"
            yield Row(
                f"episodes of {name} that stay up at 0.35 to 0.65 m/s",
                "",
                sum(walks),
                10,
                unit="",
                detail=detail,
            )
            steps = robots.assert_c_repeats(policy, mjcf, arguments, Path(tempfile.mkdtemp(dir=scratch)))
            yield Row(
                f"steps of {name} that its C controller repeats to the bit", "native", steps, 1000, unit=""
            )
        yield from _diagnosed(Path(scratch))
