"""What all tests in Python share: a private runtime folder, loopback, a seed, and the line of totals."""

import os
import tempfile

import pytest

os.environ["UCX_NET_DEVICES"] = "lo"


@pytest.fixture(autouse=True)
def runtime_folder(monkeypatch):
    """Not under tmp_path, which can be too long for a socket's name."""
    with tempfile.TemporaryDirectory(prefix="kv-") as folder:
        monkeypatch.setenv("KV_RUNTIME_DIR", folder)
        yield folder


@pytest.fixture
def seed():
    seed = int(os.environ.get("KV_TEST_SEED", "1"))
    print(f"KV_TEST_SEED={seed}")
    return seed


def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None:
        return
    passed, failed, broken, skipped = (
        len(reporter.stats.get(key, ())) for key in ("passed", "failed", "error", "skipped")
    )
    print(f"{passed} passed, {failed + broken} failed" + (f", {skipped} skipped" if skipped else ""))
