"""Builds the C extension. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "topocomm.runtime._native",
            sources=sorted(glob("topocomm/runtime/native/*.c")),
            depends=sorted(glob("topocomm/runtime/native/*.h")),
            libraries=["m", "pthread"],
            # A fused multiply-add rounds once where the GPUs round twice, and deterministic mode promises equal bits.
            extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-Wextra"],
        )
    ]
)
