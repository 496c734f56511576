import gc
import os
import signal
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

import pytest
from hypothesis import HealthCheck, settings

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("thorough", max_examples=1000, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Graphs are many small objects, and at Python's own pace the collector takes a sixth of the suite's time.
gc.set_threshold(50_000)

# A shell starts a background job with Ctrl-C ignored, and the tests that send it would wait for ever.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

if sys.platform == "win32":  # these name signals that it lacks
    collect_ignore = ["evaluation/workers", "evaluation/sweeps/test_faults.py"]

    @pytest.fixture(autouse=True)
    def no_workers(monkeypatch):
        def skip(*_, **__):
            pytest.skip("workers and timeouts need Linux or macOS")

        monkeypatch.setattr("policyrunner.evaluation.workers.pool.WorkerPool.__init__", skip)


def pytest_collection_finish():
    """All that was imported stays to the end, so no collection needs to look at it."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_hidden_failure_to_compile(request, monkeypatch):
    """Under `auto` it is only a warning, which a test or the code under test might filter."""
    if not request.node.get_closest_marker("failing_backend"):
        monkeypatch.setattr("policyrunner.policies.runtime.executable.warn", pytest.fail)
