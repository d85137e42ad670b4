import sys

import pytest

from gapfield.app.cli import commands, main
from tests.pumps import PUMPS


@pytest.fixture
def run_cli(monkeypatch, capsysbinary, tmp_path):
    """Run the command in this process. It returns the exit code or message, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["gapfield", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        captured = capsysbinary.readouterr()
        return caught.value.code, captured.out.decode(), captured.err.decode()

    return run_command


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """A model file of the example table."""
    path = tmp_path_factory.mktemp("model") / "pumps.gapfield"
    flags = ["--target", "condition", "--output", str(path)]
    commands(["fit", str(PUMPS), *flags], standalone_mode=False)
    return path
