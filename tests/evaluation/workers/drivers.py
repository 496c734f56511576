"""Commands in processes of their own, which tests can kill.

They are forks of one clean interpreter. So the imports are paid once, and their own workers are forks too,
which those of a test process with threads cannot be.
"""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

PRELOADED = ["policyrunner.cli.main", "policyrunner.evaluation.sweeps.sweep", "scipy.special", "pytest"]


class Driver:
    """Runs `policyrunner ARGUMENTS` for a `with` block, as the leader of a session."""

    def __init__(self, folder, *arguments, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.logs = Path(tempfile.mkdtemp(dir=folder))
        self.process = context.Process(target=_main, args=(self.logs, [*map(str, arguments)], environment))

    def __enter__(self):
        self.process.start()
        self.pid = self.process.pid
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def wait(self):
        """Returns `code`, `out` and `err`."""
        self.process.join(180)
        out, err = ((self.logs / name).read_text() for name in "12")
        return SimpleNamespace(code=self.process.exitcode, out=out, err=err)


def _main(logs, arguments, environment):
    from policyrunner.cli.main import main

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(logs / str(stream), os.O_WRONLY | os.O_CREAT), stream)
    main(arguments)
