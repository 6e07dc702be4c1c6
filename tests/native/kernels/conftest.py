import pytest

from llama_convert import native


@pytest.fixture(params=native.ISAS)
def isa(request):
    """Run the test on each instruction set."""
    if request.param not in native.supported_isas():
        pytest.skip(f"this CPU lacks {request.param}")
    with native.using_isa(request.param):
        yield request.param
