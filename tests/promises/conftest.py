import logging

import pytest


@pytest.fixture(autouse=True)
def _no_tool_warnings(caplog: pytest.LogCaptureFixture) -> None:
    """Tools fail on purpose thousands of times here, and each would log a traceback."""
    caplog.set_level(logging.ERROR, "bide")
