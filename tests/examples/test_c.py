"""The C examples swing the pendulum up, to the same digits here, on a microcontroller and in a browser."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import browser, c

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    copy = tmp_path_factory.mktemp("c") / "examples"
    return shutil.copytree(EXAMPLES, copy, ignore=shutil.ignore_patterns("build")) / "c"


def make(folder, target):
    c.need("make", "cc")
    return c.run("make", "-s", target, f"POLICYRUNNER={sys.executable} -m policyrunner", cwd=folder).decode()


def readings(text):
    return [
        tuple(map(float, line)) for line in re.findall(r"step +(\d+): height +(\S+), torque +(\S+)", text)
    ]


@pytest.fixture(scope="module")
def here(folder):
    printed = make(folder, "run")
    assert "self-test passed" in printed
    return readings(printed)


def test_a_program_swings_it_up(here):
    assert [step for step, height, _ in here if height > 0.95][-2:] == [160, 200]


def test_a_cortex_m4f_prints_the_same(folder, here):
    c.need("arm-none-eabi-gcc", "qemu-system-arm")
    printed = make(folder, "cortex-m4")
    assert ("self-test passed" in printed, readings(printed)) == (True, here)


def test_a_page_plays_the_same(folder, here):
    c.TOOLCHAINS["wasm"].need()
    make(folder, "web")
    with browser.opened(folder / "build" / "swing.html") as page:
        page.clock.install(time=0)
        page.clock.pause_at(60)
        page.reload()
        page.locator("#proof", has_text="self-test passed").wait_for()

        def after(steps):
            page.clock.run_for(50 * steps)
            (reading,) = readings(page.inner_text("#reading"))
            return reading

        assert [after(40) for _ in here] == here
        assert float(page.get_attribute("#rod", "y2")) < -0.95
        page.click("#push")
        assert after(10)[1] < 0.9
        page.click("#restart")
        assert after(40) == here[0]
