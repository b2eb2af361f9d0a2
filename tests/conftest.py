"""Gives each test run a cache folder of its own, unless SCANFOLD_CACHE_DIR names one."""

import os
import tempfile


def pytest_configure(config):
    # xdist starts its workers after this hook, so they inherit the folder and share what is compiled.
    if not os.environ.get("SCANFOLD_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="scanfold-tests-")
        os.environ["SCANFOLD_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from support.cuda import skip_without_gpu

        skip_without_gpu()
