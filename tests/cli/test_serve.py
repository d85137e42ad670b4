import subprocess
import sys

import pytest

from tests.servers import GAPFIELD_COMMAND, build_environment


def test_help_imports_no_heavy_module():
    script = "import sys, gapfield.app.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "click" in modules
    assert not {"numpy", "numba", "pydantic", "fastapi"}.intersection(modules)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--store", "mysql://"], "sqlite:///"),
        (["--workers", "0"], "GAPFIELD_WORKERS"),
        ([], "already in use"),
    ],
)
@pytest.mark.slow
def test_startup_error_is_one_line(server, flags, expected):
    variables = build_environment(store=server.store, port=server.port)
    process = subprocess.run(
        [*GAPFIELD_COMMAND, "serve", *flags],
        env=variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    (line,) = process.stderr.splitlines()
    assert (process.returncode, line[:10]) == (1, "gapfield: ")
    assert expected in line


def test_accept_store(run_cli, tmp_path):
    code, stdout, _ = run_cli("accept-store", "--store", f"sqlite:///{tmp_path / 'models.db'}")
    assert (code, stdout[:9]) == (0, "Accepted ")
