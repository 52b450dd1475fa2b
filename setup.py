"""Builds the C core twice: with Python's binding, and as the library that stands in front of NCCL."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

# A fused multiply-add rounds once where the GPUs round twice, and deterministic mode promises equal bits.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-Wextra", "-Wno-missing-field-initializers"]


def with_core(name: str, folder: str) -> Extension:
    sources = sorted(glob(f"topocomm/core/{folder}/*.c") + glob("topocomm/core/src/*.c"))
    headers = glob("topocomm/core/**/*.h", recursive=True)
    return Extension(name, sources, libraries=["dl", "m", "pthread"], extra_compile_args=FLAGS, depends=headers)


class BuildWithStartHook(build_py):
    """Adds topocomm.pth, whose line Python runs as it starts. Only the top of site-packages will do for that."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("topocomm.pth", f"{top}/topocomm.pth")


setup(
    ext_modules=[with_core("topocomm.core._native", "binding"), with_core("topocomm.core._nccl_library", "library")],
    cmdclass={"build_py": BuildWithStartHook},
)
