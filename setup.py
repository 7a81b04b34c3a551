"""Hands the native build to cffi; everything else is in pyproject.toml."""

import platform
import runpy

from setuptools import setup

build = runpy.run_path("native/build.py")
tag = f"manylinux_{build['OLDEST_GLIBC'].replace('.', '_')}_{platform.machine()}"
setup(
    cffi_modules=["native/build.py:formats"],
    cmdclass={"build_ext": build["BuildNative"]},
    options={"bdist_wheel": {"py_limited_api": "cp311", "plat_name": tag}},
)
