import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tools import vgpu
from topocomm.runtime.cuda import nccl

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


_CACHE = pytest.StashKey()


def pytest_unconfigure(config):
    shutil.rmtree(config.stash[_CACHE], ignore_errors=True)


@pytest.fixture(autouse=True)
def _no_tuning_results(pytestconfig):
    """Tests share the verdicts on links and paths, which take seconds to get, but not each other's choices."""
    for path in Path(pytestconfig.stash[_CACHE]).glob("tuning-*.json"):
        path.unlink()


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """A cache as on a user's first run. This gives its folder."""
    monkeypatch.setenv("TOPOCOMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def one_engine(monkeypatch):
    """For a test of one engine, the fused one unless it names another. No other path or self-test comes between."""
    for name, value in {"TOPOCOMM_ENGINE": "fused", "TOPOCOMM_PROBE": "0"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def without_nccl(monkeypatch):
    """For a test of topocomm's own paths in this process. The model then chooses among them."""
    monkeypatch.setattr(nccl, "version", lambda: None)


def pytest_configure(config):
    """Tests have the settings that users have."""
    for name in list(os.environ):
        if name.startswith(("TOPOCOMM", "MXNET_", "NCCL_")) and not name.startswith("TOPOCOMM_VGPU"):
            del os.environ[name]
    # But for this one: virtual GPUs would spend the whole budget in each job. tuning/test_measuring.py has the default.
    os.environ["TOPOCOMM_TUNE_BUDGET"] = "0"
    os.environ["TOPOCOMM_CACHE_DIR"] = config.stash.setdefault(_CACHE, tempfile.mkdtemp(prefix="topocomm-"))
    # Hundreds of processes would each compile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Each would also start threads for NumPy's matrix products, which spin for a tenth of a second.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # The environments of `make test-torch-versions` have no CuPy, as those of CPU jobs do not.
    if find_spec("cupy") and not vgpu.has_real_gpu():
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

    with vgpu.inherited_by_children():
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
