import os

import pytest

from forebay.kernel.jobs import kernel_advice


@pytest.fixture(autouse=True)
def built_kernel(monkeypatch):
    monkeypatch.delenv("FOREBAY_KERNEL", raising=False)
    if advice := kernel_advice():
        (pytest.fail if os.environ.get("REQUIRE_KERNEL") else pytest.skip)(advice)
