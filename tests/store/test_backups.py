"""Runs the backup and restore commands in docs/operations.md."""

import os
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from gapfield.app.errors import StoreReplacedError, StoreUnavailableError
from gapfield.app.store import open_store
from tests.redis_servers import RedisServer
from tests.store.helpers import add_model

OPERATIONS_PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


def extract_commands(heading):
    section = OPERATIONS_PAGE.read_text().split(f"\n### {heading}\n")[1].split("\n#")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def run_shell(commands, directory, **variables):
    subprocess.run(["sh", "-ec", commands], cwd=directory, env=os.environ | variables, check=True)


def assert_only_first_model_exists(store):
    assert [entry.id for entry in store.models.list_entries(None, 9).entries] == ["first"]
    assert store.models.read_model("first")[0] == b"model"


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="needs the sqlite3 command")
def test_sqlite_backup_and_restore(tmp_path):
    backup_commands, restore_commands = extract_commands("SQLite")
    url = f"sqlite:///{tmp_path}/models.db"
    with closing(open_store(url)) as store:
        add_model(store, "first")
        run_shell(backup_commands, tmp_path)
        add_model(store, "second")

    run_shell(restore_commands, tmp_path)

    with closing(open_store(url)) as store:
        assert_only_first_model_exists(store)


@pytest.mark.slow
def test_redis_backup_and_restore_with_open_store(tmp_path):
    backup_commands, restore_commands = extract_commands("Redis")
    with RedisServer(tmp_path) as redis, closing(open_store(redis.url)) as store:
        add_model(store, "first")
        run_shell(backup_commands, tmp_path, URL=redis.url)
        add_model(store, "second")

        redis.kill()
        with pytest.raises(StoreUnavailableError):
            store.read_revision()
        run_shell(restore_commands, tmp_path)
        redis.start()

        with pytest.raises(StoreReplacedError):
            store.read_revision()
        with closing(open_store(redis.url)) as admin_store:
            admin_store.accept_current_state()
        assert_only_first_model_exists(store)
