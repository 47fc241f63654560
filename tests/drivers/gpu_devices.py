"""The GPU devices that tests run on: those given with --device, or else PoCL and the stand-in.

A test that takes `gpu_uri` runs on each of them. `gpu_target` is the target to compile it for.
"""

from contextlib import contextmanager

import pytest

from iree_py.errors import DeviceError
from iree_py.hal.registry import DRIVERS
from iree_py.hal.uri import DeviceUri

_WITHOUT_A_GPU = {"opencl": ["opencl://0?format=spv", "opencl://0?format=cl"], "cuda": ["cuda://0"]}
_EVERYDAY_SEED = 2  # its graph is quick to compile


def _given(config, driver):
    return [uri for uri in config.getoption("--device") if DeviceUri.parse(uri).driver == driver]


def _uris(config, driver):
    return _given(config, driver) or _WITHOUT_A_GPU[driver]


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-graphs", type=int, default=3, metavar="N", help="random graphs for each GPU device"
    )


def pytest_generate_tests(metafunc):
    if "graph_seed" in metafunc.fixturenames:
        seeds = [
            pytest.param(seed, marks=() if seed == _EVERYDAY_SEED else pytest.mark.slow)
            for seed in range(metafunc.config.getoption("--gpu-graphs"))
        ]
        metafunc.parametrize("graph_seed", seeds)
    if "gpu_uri" in metafunc.fixturenames:
        uris = [uri for driver in _WITHOUT_A_GPU for uri in _uris(metafunc.config, driver)]
        metafunc.parametrize("gpu_uri", uris, indirect=True)


@pytest.fixture
def gpu_uri(request):
    request.getfixturevalue(f"{DeviceUri.parse(request.param).driver}_uri")
    return request.param


@pytest.fixture
def gpu_target(gpu_uri):
    return DeviceUri.parse(gpu_uri).driver


@pytest.fixture
def opencl_uri(request, missing):
    """The OpenCL device that was given, or PoCL."""
    if given := _given(request.config, "opencl"):
        return given[0]
    try:
        formats = DRIVERS["opencl"].devices()[0].formats
    except DeviceError:
        formats = ()
    if "spv" not in formats:
        missing("no OpenCL runtime takes SPIR-V; `python -m tests.gpu_tools` installs one")
    return "opencl://0"


@pytest.fixture
def cuda_uri(request):
    """The NVIDIA GPU that was given, or the stand-in."""
    if given := _given(request.config, "cuda"):
        return given[0]
    request.getfixturevalue("stand_in")
    return "cuda://0"


@pytest.fixture
def plug_in_stand_in(request, missing):
    """`with plug_in_stand_in(memory=...) as machine:` gives the process two stand-in GPUs."""
    try:
        from tests import libcuda
    except ImportError as error:
        missing(f"cuda-python is not installed: {error}")
    if _given(request.config, "cuda") or libcuda.library.is_displaced():
        pytest.skip("a process can't have both NVIDIA's libcuda and the stand-in")

    @contextmanager
    def plug_in(**properties):
        with libcuda.plugged_in(**properties) as machine:
            yield machine
        assert not machine.leaks

    return plug_in


@pytest.fixture
def stand_in(plug_in_stand_in):
    with plug_in_stand_in() as machine:
        yield machine
