"""Speed over batch sizes, drawn into docs/images/speed.svg, and native's share of the core's peak."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import policyrunner as pr
from benchmarks import models
from benchmarks.timing import Row, Skip, seconds_per_call
from policyrunner.policies.backends.registry import installed

PLOT = Path(__file__).parents[1] / "docs" / "images" / "speed.svg"
BATCHES = (1, 4, 16, 64, 256, 1024, 4096)
COLOURS = {
    "native": "#2b62d9",
    "numpy": "#1a9a6c",
    "onnxruntime IOBinding": "#e07b12",
    "onnxruntime run": "#76808f",
}

Curves = dict[str, list[float]]  # by contestant, the seconds for one call at each batch size


def _curves(size: str) -> Curves:
    model = models.dense(size)
    native, numpy, session = pr.load(model, "native"), pr.load(model, "numpy"), models.session_of(model)
    times = []
    for batch in BATCHES:
        feeds = models.feeds_for(native, batch)
        ours = [models.bound(policy, batch) for policy in (native, numpy)]
        peers = [models.io_binding(session, feeds), models.session_run(session, feeds)]
        times.append(seconds_per_call(*ours, *peers, budget=0.5))
    return dict(zip(COLOURS, map(list, zip(*times, strict=True)), strict=True))


def _draw(by_size: dict[str, Curves]) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise Skip("the plot needs matplotlib") from None
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(by_size), sharey=True)
    for panel, (size, curves) in zip(panels, by_size.items(), strict=True):
        for name, times in curves.items():
            ratios = [peer / ours for ours, peer in zip(times, curves["onnxruntime run"], strict=True)]
            panel.loglog(BATCHES, ratios, "o-", color=COLOURS[name], label=name, markersize=4)
        panel.set(title=f"{size}: {'-'.join(map(str, models.DENSE[size][0]))}", xlabel="batch size")
        panel.set_xticks(BATCHES, map(str, BATCHES))
        panel.minorticks_off()
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    panels[0].set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
    panels[0].set_ylabel("speed against InferenceSession.run")
    panels[-1].legend(frameon=False)
    PLOT.parent.mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(PLOT, metadata={"Date": None})


def rows() -> Iterator[Row]:
    if "native" not in installed():
        raise Skip("the native backend is not installed")
    from benchmarks.fma_peak import peak_gflops

    by_size = {}
    for size, (widths, _) in models.DENSE.items():
        by_size[size], peak = _curves(size), peak_gflops()
        operations = 2 * sum(a * b for a, b in itertools.pairwise(widths))
        seconds, batch = min((time / n, n) for time, n in zip(by_size[size]["native"], BATCHES, strict=True))
        reached = operations / seconds / 1e9
        detail = f"{reached:.0f} of {peak:.0f} GFLOP/s, at batch {batch:,}"
        yield Row(
            f"native arithmetic, {size}", "the core's FMA peak", 100 * reached / peak, unit="%", detail=detail
        )
    _draw(by_size)
