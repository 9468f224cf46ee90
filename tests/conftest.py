import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import simulator

# Tests run side by side, and some start several ranks.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No test depends on the clock, and on the simulated GPU time means nothing. Tests of tuning set this themselves.
os.environ["MEGATRAIN_TUNING_SECONDS"] = "0"

if find_spec("hypothesis"):  # the GPU tests need only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


SLOW = Path(__file__).with_name("slow.txt")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests that slow.txt lists.")
    parser.addoption("--require-simulator", action="store_true", help="Fail where the simulated GPU would be skipped.")


def pytest_configure(config):
    if config.option.slow:  # for the tests that start pytest again, on a simulated GPU
        os.environ["PYTEST_ADDOPTS"] = "--slow"
    if "gpu" not in config.option.markexpr:  # the other tests are written for the CPU, on any machine
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no file without a GPU test, since the others need the development packages."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_modifyitems(config, items):
    import torch

    # A test that is named on the command line runs, and so does any that a real GPU is asked for.
    runs_all = config.option.slow or any("::" in argument for argument in config.args)
    slow = () if runs_all else tuple(line for line in SLOW.read_text("utf-8").splitlines() if line.startswith("tests/"))
    for item in items:
        if item.nodeid in slow and (simulator.is_active() or "gpu" not in config.option.markexpr):
            item.add_marker(pytest.mark.skip(reason="listed in slow.txt; select it with --slow"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device and -m gpu"))
        if (mark := item.get_closest_marker("hardware")) and simulator.is_active():
            item.add_marker(pytest.mark.skip(reason=f"needs a real GPU: {mark.args[0]}"))
        if item.get_closest_marker("manual") and "manual" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="select it with -m manual"))
    items.sort(key=lambda item: "simulated" not in item.path.parts)  # the longest first, so that no core waits for them


@pytest.fixture
def simulated_gpus(request):
    """`simulator.environment`, for a test that starts its own processes."""
    if reason := simulator.obstacle():
        (pytest.fail if request.config.option.require_simulator else pytest.skip)(reason)
    return lambda *gpus: os.environ | simulator.environment(*gpus)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test marked `simulated` runs in a new process, because a GPU must be there before torch is imported."""
    mark = pyfuncitem.get_closest_marker("simulated")
    if not mark or simulator.is_active():
        return None
    env = pyfuncitem._request.getfixturevalue("simulated_gpus")(*mark.args)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    command += ["-m", "manual"] if pyfuncitem.get_closest_marker("manual") else []
    done = subprocess.run(command, cwd=pyfuncitem.config.rootpath, env=env, capture_output=True, text=True)
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return True
