from importlib.util import find_spec

import pytest

from simulation import simulated_card


def simulate(kernels):
    if kernels == "triton" and not find_spec("triton"):
        pytest.skip("Triton is for Linux")
    with simulated_card(kernels):
        yield kernels


@pytest.fixture(params=["plain", "triton"])
def kernels(request):
    """The device "cuda" is a simulated card with each kind of kernels."""
    yield from simulate(request.param)


@pytest.fixture
def plain():
    yield from simulate("plain")


@pytest.fixture
def triton():
    yield from simulate("triton")
