"""pip's installation from a git URL, for a machine without libkv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target"]
CHECK = """
import kvtools
kvtools.Pool(kvtools.Layout("gemma-3-1b"), device="cpu", tokens=64).create("s", 64)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "/libkv.so" in line})
"""


def pip_install(source, target, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "KVTOOLS_LIBKV"} | variables
    return subprocess.run(
        [*PIP, target, source], env=environment, capture_output=True, text=True, timeout=900
    )


@pytest.fixture
def repository(tmp_path):
    """Of the files as they are now, be they committed or not."""
    if not shutil.which("git"):
        pytest.skip("there is no git")
    folder = tmp_path / "repository.git"
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email="]
    subprocess.run(["git", "init", "--quiet", "--bare", folder], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--message", "Test"]):
        subprocess.run([*git, *command], cwd=ROOT, check=True)
    return folder


def test_the_package_carries_its_own_library(repository, tmp_path):
    site, quickly = tmp_path / "site", "--without-cuda CFLAGS=-O0"
    result = pip_install(
        f"git+file://{repository}#subdirectory=share/python", site, KV_CONFIGURE_FLAGS=quickly
    )
    assert result.returncode == 0, result.stdout + result.stderr
    loaded = subprocess.check_output([sys.executable, "-c", CHECK], cwd=site, env={}, text=True)
    assert loaded == f"{site}/kvtools/libkv.so.0\n"
    assert (site / "kvtools/py.typed").exists() and (site / "kvtools/transformers/cache.py").exists()


def test_missing_packages_are_named(tmp_path):
    hiding = tmp_path / "dpkg-query"
    hiding.write_text("#!/bin/sh\nexit 1\n")
    hiding.chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PKG_CONFIG_LIBDIR": str(tmp_path),
        "PKG_CONFIG_PATH": "",
    }
    source = "from binding import libkv; libkv.obtain(None)"
    result = subprocess.run(
        [sys.executable, "-c", source],
        cwd=ROOT / "share/python",
        env=variables,
        capture_output=True,
        text=True,
    )
    assert (
        result.returncode == 1
        and "needs these packages" in result.stderr
        and "libjansson-dev" in result.stderr
    )
