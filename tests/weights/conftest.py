import pytest


@pytest.fixture(params=[None, ["tcp"]], ids=["leased", "staged"])
def reader(request, new_site):
    """An engine for each of the two ways in which a version comes within reach."""
    return new_site(transports=request.param).engine
