"""The libkv to link: the one that KVTOOLS_LIBKV names, or else a new build of the surrounding tree."""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

SONAME = "libkv.so.0"
TREE = Path(__file__).resolve().parent.parent.parent.parent
SOURCES = ("bin", "kernels", "lib", "man", "share", "tests", "configure.ac", "Makefile.am")
OPTIONAL_PACKAGE = "libucx-dev"


@dataclass(frozen=True)
class Library:
    include_dir: Path
    lib_dir: Path
    is_carried: bool = False  # in the wheel


def obtain(scratch: Path) -> Library:
    choice = os.environ.get("KVTOOLS_LIBKV")
    if not choice and (TREE / "lib/libkv.sym").exists():
        return _build(scratch)
    if choice and choice != "pkg-config":
        prefix = Path(choice)
        if not prefix.is_absolute():
            raise SystemExit(f"kvtools: KVTOOLS_LIBKV is '{choice}'; give an absolute path, or pkg-config")
        library = Library(prefix / "include", prefix / ("lib64" if _has_lib64(prefix) else "lib"))
    else:
        library = Library(_ask_pkg_config("includedir"), _ask_pkg_config("libdir"))
    for needed in (library.include_dir / "kv/kv.h", library.lib_dir / "libkv.so"):
        if not needed.exists():
            raise SystemExit(f"kvtools: {needed} is missing; `./setup install PREFIX` installs libkv")
    return library


def _has_lib64(prefix: Path) -> bool:
    return (prefix / "lib64/libkv.so").exists()


def _ask_pkg_config(variable: str) -> Path:
    return Path(_run(["pkg-config", "--print-errors", f"--variable={variable}", "libkv"]).strip())


def _run(command: list[str], folder: Path | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SystemExit(f"kvtools: cannot run {command[0]}: {error.strerror}") from None
    if result.returncode:
        raise SystemExit(f"{result.stdout}{result.stderr}kvtools: `{shlex.join(command)}` has failed")
    return result.stdout


def _check_packages() -> None:
    missing = _run(["bash", str(TREE / "setup"), "missing"]).split()
    if missing == [OPTIONAL_PACKAGE]:
        print(f"kvtools: {OPTIONAL_PACKAGE} is missing, so there will be no ucx transport")
    elif missing:
        raise SystemExit(
            f"kvtools: building libkv needs these packages (the names are Debian's): {' '.join(missing)}\n"
            "Install them, or set KVTOOLS_LIBKV to the prefix of an installed libkv."
        )


def _build(scratch: Path) -> Library:
    """Works in a copy, since the tree may be read-only, or configured already."""
    _check_packages()
    copy, prefix = scratch / "tree", scratch / "prefix"
    (copy / "build-aux/m4").mkdir(parents=True, exist_ok=True)
    for name in SOURCES:
        if (TREE / name).is_dir():
            shutil.copytree(TREE / name, copy / name, dirs_exist_ok=True)
        else:
            shutil.copy(TREE / name, copy)

    flags = shlex.split(os.environ.get("KV_CONFIGURE_FLAGS", ""))
    shell = shutil.which("dash") or "sh"  # libtool runs for each object, and is quickest under dash
    places = [f"--prefix={prefix}", f"--libdir={prefix}/lib", f"CONFIG_SHELL={shell}"]
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    _run(["autoreconf", "--install"], copy)
    _run([shell, "configure", "--disable-dependency-tracking", *places, *flags], copy)
    _run(["make", jobs, "install-libLTLIBRARIES", "install-kvincludeHEADERS"], copy)
    _run(["strip", "--strip-debug", str((prefix / "lib" / SONAME).resolve())])
    return Library(prefix / "include", prefix / "lib", is_carried=True)
