"""Runs the commands of docs/privacy.md unmodified."""

import re

import pytest

from tests.api_helpers import assert_success
from tests.clients.runners import run_script
from tests.servers import Server

STRICT_CURL = 'curl() { command curl --fail-with-body "$@"; }\n'


@pytest.mark.slow
def test_recipe_erases_subject_from_rows_models_and_history(tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/privacy.md").read_text()
    setup, *steps = re.findall(r"^```sh\n(.*?)^```$", page, re.M | re.S)
    key = re.search(r'remove: \[("[^"]+")\]', page)[1].encode()

    def find_files_with_key():
        return [path for path in tmp_path.glob("models.db*") if key in path.read_bytes()]

    with Server(tmp_path) as server:

        def run_commands(script):
            script = STRICT_CURL + script.replace("http://127.0.0.1:8000", server.url)
            run_script(script, pytestconfig.rootpath)

        run_commands(setup)
        assert find_files_with_key()
        run_commands("".join([setup, *steps]))
        [card] = assert_success(server.client.get("/models"))["models"]
        alias = assert_success(server.client.get("/aliases/pumps"))
        assert (card["rows"], alias["model_id"], alias["previous"]) == (399, card["id"], [])
        assert key not in server.client.get("/models/pumps/export").content
        assert not find_files_with_key()
