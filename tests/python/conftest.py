import os

import pytest

os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each device, which is torch's default meanwhile."""
    import torch

    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_terminal_summary(terminalreporter):
    errors = [error for report in terminalreporter.getreports("passed") for _, error in report.user_properties]
    if errors:
        terminalreporter.write_line(f"{len(errors)} outside references, largest error {max(errors):.1e}")
