"""Gives each test run a cache folder of its own, unless SCANFOLD_CACHE_DIR names one, and routes to a GPU."""

import os
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--simulate-on-gpu", action="store_true", help="run on a CUDA device what tests would simulate")


def pytest_configure(config):
    # xdist starts its workers after this hook, so they inherit the folder and share what is compiled.
    if not os.environ.get("SCANFOLD_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="scanfold-tests-")
        os.environ["SCANFOLD_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture(autouse=True, scope="session")
def simulate_on_gpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("simulate_on_gpu"):
            from support.on_device import bind

            patch.setattr("scanfold.compiled._Simulator._bind", bind)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from support.cuda import skip_without_gpu

        skip_without_gpu()
