"""Videos of chosen episodes. A seed fixes its episode, so they are chosen by score and then played again."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from policyrunner.envs.episodes import Episode
from policyrunner.envs.errors import FAILURES, EnvError, explain
from policyrunner.envs.options import RunOptions
from policyrunner.envs.rollout import RolloutLoop
from policyrunner.envs.source import EnvSource
from policyrunner.envs.team import Player
from policyrunner.policies.support.extras import require
from policyrunner.policies.support.files import PathLike, check_output, replacing
from policyrunner.tensors import Array
from policyrunner.tensors.errors import FileError, UsageError, warn

CHOICES = ("first", "worst", "median", "best", "all")

_ENCODINGS = {
    # Players want even sizes, and this pixel format.
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-pix_fmt", "yuv420p"],
    # Browsers slow a GIF down if its frames are too short.
    ".gif": ["-vf", "fps={slowed},split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"],
}


class Video:
    """A video that is yet to be made. All that can be checked is checked at once, ahead of any long work.

    `episodes` are seeds, or words from `CHOICES`.
    """

    def __init__(
        self,
        path: PathLike,
        episodes: str | int | Iterable[str | int],
        agent: Player,
        source: EnvSource,
        options: RunOptions,
        inputs: Iterable[PathLike] = (),
    ) -> None:
        self._inputs = list(inputs)
        self._path = check_output(path, self._inputs)
        if self._path.suffix.lower() not in _ENCODINGS:
            raise UsageError(f"{self._path}: a video is saved as .mp4 or .gif; give a name that ends so")
        listed = list(episodes) if isinstance(episodes, list | tuple | range) else [episodes]
        self._choices = [_checked(choice, options.seeds) for choice in listed or ["first"]]
        self._ffmpeg = require("imageio_ffmpeg", "video", "a video").get_ffmpeg_exe()
        self._agent, self._source = agent, source.rendering("rgb_array")
        self._max_steps = options.max_steps
        list(self._frames(options.seeds[0], max_steps=1))

    def save(self, returns: Mapping[int, float]) -> list[int]:
        """Write the video, given each seed's return. Returns the seeds of the episodes that it shows."""
        seeds = list(dict.fromkeys(seed for choice in self._choices for seed in _choose(choice, returns)))
        frames = (frame for seed in seeds for frame in self._frames(seed, self._max_steps, returns[seed]))
        with replacing(self._path, self._inputs) as scratch, contextlib.closing(frames):
            self._encode(frames, scratch)
        return seeds

    def _frames(self, seed: int, max_steps: int | None, expected: float | None = None) -> Iterator[Array]:
        with RolloutLoop(self._agent, self._source, [seed], RunOptions(max_steps=max_steps)) as loop:
            for event in loop.run(steps=True):
                if not isinstance(event, Episode):
                    yield self._render(loop)
                elif expected is not None and event.total_reward != expected:
                    warn(
                        f"{self._path}: played again, seed {seed} scored {event.total_reward:g} "
                        f"and not {expected:g}; the env does not repeat, so it is not the same"
                    )

    def _render(self, loop: RolloutLoop) -> Array:
        lane = loop.lanes.active[0]
        try:
            frame = np.asarray(loop.lanes.render(lane))
        except EnvError as error:
            raise EnvError(f"{self._source.name}: {error}") from error.__cause__
        except FAILURES as error:
            raise EnvError(
                f"{self._source.name}: rendering failed with {explain(error)}; "
                "on a machine without a display, MuJoCo needs MUJOCO_GL=egl"
            ) from error
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
            raise EnvError(
                f"{self._source.name}: render gave {frame.dtype} of shape {frame.shape}; "
                "a video needs uint8 of shape (height, width, 3)"
            )
        return frame[:, :, :3]

    def _encode(self, frames: Iterator[Array], file: Path) -> None:
        first = next(frames)
        height, width, _ = first.shape
        rate = float(self._source.metadata.get("render_fps") or 30)
        command = [self._ffmpeg, "-loglevel", "error", "-f", "rawvideo", "-pix_fmt", "rgb24"]
        command += ["-s", f"{width}x{height}", "-r", str(rate), "-i", "-"]
        command += [part.format(slowed=min(rate, 25)) for part in _ENCODINGS[file.suffix.lower()]]
        with tempfile.TemporaryFile() as log:
            encoder = subprocess.Popen([*command, "-threads", "1", file], stdin=subprocess.PIPE, stderr=log)
            with contextlib.suppress(BrokenPipeError), encoder:  # its log says why it stopped reading
                for frame in itertools.chain([first], frames):
                    if frame.shape != first.shape:
                        raise EnvError(f"{self._source.name}: its frames change size; a video needs one size")
                    cast(IO[bytes], encoder.stdin).write(frame.tobytes())
            if encoder.wait():
                log.seek(0)
                raise FileError(f"{self._path}: ffmpeg failed: {log.read().decode(errors='replace').strip()}")


def _checked(choice: Any, seeds: Sequence[int]) -> str | int:
    text = str(choice).strip().lower()
    if text in CHOICES:
        return text
    if text.isdecimal() and len(text) < 20 and int(text) in seeds:
        return int(text)
    raise UsageError(
        f"video of {choice!r}: choose from {', '.join(CHOICES)}, or a seed from {seeds[0]} to {seeds[-1]}"
    )


def _choose(choice: str | int, returns: Mapping[int, float]) -> list[int]:
    if isinstance(choice, int):
        return [choice]
    seeds = sorted(returns)
    ranked = sorted(seeds, key=returns.__getitem__)
    one = {"first": seeds[0], "worst": ranked[0], "median": ranked[len(ranked) // 2], "best": ranked[-1]}
    return seeds if choice == "all" else [one[choice]]
