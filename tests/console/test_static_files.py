from tests.api_helpers import assert_problem
from tests.pumps import EXAMPLES, PUMPS

CONSOLE_DIRECTORY = EXAMPLES.parent / "src" / "gapfield" / "app" / "console"
STATIC_FILES = [
    path.relative_to(CONSOLE_DIRECTORY).as_posix() for path in CONSOLE_DIRECTORY.rglob("*.*")
]


def test_static_files_are_public_with_strict_csp(keyed_server):
    with keyed_server.create_client(None) as anonymous_client:
        for path in ["/", *(f"/console/{name}" for name in STATIC_FILES)]:
            response = anonymous_client.get(path).raise_for_status()
            policy = response.headers["content-security-policy"]
            assert policy.startswith("default-src 'none'")
            assert "unsafe" not in policy
        cached_response = anonymous_client.get(
            path, headers={"If-None-Match": response.headers["etag"]}
        )
        assert cached_response.status_code == 304


def test_unknown_path_returns_404(client):
    for name in ("", "lib", "absent.js", "%2e%2e/settings.py", "%00", "x" * 5000):
        assert_problem(client.get(f"/console/{name}"), 404)


def test_bundled_example_matches_examples_directory():
    assert (CONSOLE_DIRECTORY / "pumps.csv").read_bytes() == PUMPS.read_bytes()
