"""Compiles the two extensions against a libkv, which binding/libkv.py finds or builds."""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from binding import declarations, libkv  # noqa: E402

BINDING = Extension("kvtools._libkv", [], include_dirs=["binding"], libraries=["kv"], py_limited_api=True)
DLPACK = Extension("kvtools._dlpack", ["binding/dlpack.c"], py_limited_api=True)


class BuildAgainstLibkv(build_ext):  # type: ignore[misc, unused-ignore]
    def run(self) -> None:
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise SystemExit("kvtools: Python's headers are missing; on Debian, install python3-dev")
        library = libkv.obtain(Path(self.build_temp, "libkv").resolve())
        source = Path(self.build_temp, "libkv.c")
        source.parent.mkdir(parents=True, exist_ok=True)
        declarations.write_extension(library.include_dir, source)

        BINDING.sources = [str(source)]
        BINDING.include_dirs.append(str(library.include_dir))
        BINDING.library_dirs = [str(library.lib_dir)]
        BINDING.runtime_library_dirs = ["$ORIGIN" if library.is_carried else str(library.lib_dir)]
        super().run()
        if library.is_carried:
            package = Path(self.get_ext_fullpath(BINDING.name)).parent
            shutil.copy(library.lib_dir / libkv.SONAME, package)


# Nothing is kept between builds, so none can take up another's library.
with tempfile.TemporaryDirectory(prefix="kvtools-") as scratch:
    setup(
        ext_modules=[BINDING, DLPACK],
        cmdclass={"build_ext": BuildAgainstLibkv},
        options={"build": {"build_base": scratch}, "bdist_wheel": {"py_limited_api": "cp310"}},
    )
