"""A SQLite store on a small tmpfs that another file fills."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.api_helpers import (
    FAST_FIT,
    assert_problem,
    fit_fast_model,
    list_statuses,
    make_patients,
    move_alias,
    post_fit,
)
from tests.servers import Server
from tests.store.backends import find_files_containing

pytestmark = pytest.mark.slow
MARKER = "private-category"


class Disk(NamedTuple):
    directory: Path
    """The mount point, as seen from outside its mount namespace."""
    command_prefix: list[str]
    """Runs a command inside the namespace."""

    def fill(self, free_bytes):
        with (self.directory / "filler").open("ab") as file:
            size = file.tell() + shutil.disk_usage(self.directory).free - free_bytes
            os.posix_fallocate(file.fileno(), 0, size)


@pytest.fixture
def disk(tmp_path):
    """Mount a tmpfs on `tmp_path` in a private namespace, which needs no privileges."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter")
    script = 'mount -t tmpfs -o size=64m none "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        if not owner.stdout.readline():
            pytest.skip("needs user namespaces")
        prefix = ["nsenter", f"--target={owner.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Disk(Path(f"/proc/{owner.pid}/root{tmp_path}"), prefix)


@pytest.mark.parametrize(("free_bytes", "restart"), [(300 << 10, False), (0, True)])
def test_deletes_erase_and_aliases_move_on_full_disk(tmp_path, disk, free_bytes, restart):
    private_rows = [row | {"sex": MARKER + row["sex"]} for row in make_patients(2, 60_000)]
    with Server(tmp_path, disk.command_prefix) as server:
        client = server.client
        model_ids = [fit_fast_model(client, make_patients(seed)) for seed in (0, 1)]
        private_id = fit_fast_model(client, private_rows)
        assert find_files_containing(disk, MARKER)
        if restart:
            server.stop()
        disk.fill(free_bytes)
        if restart:
            server.start()

        assert_problem(post_fit(client, make_patients(3), wait=False, **FAST_FIT), 507)
        for model_id in model_ids:
            with ThreadPoolExecutor() as executor:
                futures = [executor.submit(move_alias, client, name, model_id) for name in "abcd"]
            assert [future.result().status_code for future in futures] == [200] * 4
            disk.fill(free_bytes=0)
        client.delete(f"/models/{private_id}").raise_for_status()

        assert find_files_containing(disk, MARKER) == []
        assert server.get_events("erasure_pending") == []
        assert list_statuses(client) == dict.fromkeys(model_ids, "ready")
        (disk.directory / "filler").unlink()
        fit_fast_model(client, make_patients(3))
