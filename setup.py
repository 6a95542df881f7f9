"""Builds the C kernel, if a compiler is there. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNEL = Extension(
    "forebay.kernel._native",
    sources=sorted(glob("src/forebay/kernel/c/*.c")),
    depends=sorted(glob("src/forebay/kernel/c/*.h")),
    # Fused multiply-adds would round a resize's weights in another way.
    extra_compile_args=["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[KERNEL], options={"bdist_wheel": {"py_limited_api": "cp311"}})
