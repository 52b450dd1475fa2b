import os

import pytest
from hypothesis import HealthCheck, settings

from tools import vgpu

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure():
    for name in list(os.environ):
        if name.startswith(("TOPOCOMM", "MXNET_", "NCCL_")) and not name.startswith("TOPOCOMM_VGPU"):
            del os.environ[name]
    if not vgpu.has_real_gpu():
        vgpu.activate("dgx1-v100")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cupy" in item.fixturenames and "virtual" not in item.fixturenames:
            item.add_marker(pytest.mark.any_gpu)


@pytest.fixture
def cupy():
    """CuPy, on a real GPU if there is one. A race often leaves the sum right, so any report fails the test."""
    import cupy

    yield cupy
    if vgpu.is_active():
        assert vgpu.take_problems() == []


@pytest.fixture
def virtual(cupy):
    """For tests that need the virtual DGX-1, or its counters."""
    if not vgpu.is_active():
        pytest.skip("needs the virtual GPUs")
    return vgpu


@pytest.fixture
def gpus(cupy):
    """Four ranks. With fewer GPUs than that, ranks share them."""
    count = cupy.cuda.runtime.getDeviceCount()
    return [ordinal % count for ordinal in (0, 1, 2, 4)]
