"""Hands the native build to cffi; everything else is in pyproject.toml."""

import runpy

from setuptools import setup

build = runpy.run_path("native/build.py")
setup(cffi_modules=["native/build.py:formats"], cmdclass={"build_ext": build["BuildNative"]})
