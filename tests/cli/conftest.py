import json
from typing import NamedTuple

import pytest

from forebay import _settings
from forebay.cli.main import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


@pytest.fixture
def forebay(capsys, monkeypatch):
    """Runs a command. What it configures is forgotten afterwards, as when a process ends."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(_settings, "_configured", {})
            # Otherwise the processes that later tests fork would inherit the command's cache.
            patch.setitem(_settings._process_config(), _settings._PROCESS_KEY, {})
            status = main([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return run
