import fcntl

import pytest

from tests.clients.runners import run_script

NPM_PACKAGES = ("openapi-fetch@0.17.0", "openapi-typescript@7.13.0", "typescript@5.9.3")


@pytest.fixture(scope="session")
def node_modules(pytestconfig):
    """The TypeScript tools, installed once into pytest's cache."""
    directory = pytestconfig.cache.mkdir("-".join(NPM_PACKAGES))
    with (directory / "lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # pytest-xdist's processes share the cache
        if not (marker := directory / "installed").exists():
            flags = "--no-save --no-package-lock --no-audit --no-fund --ignore-scripts"
            run_script(f"npm install --prefix . {flags} {' '.join(NPM_PACKAGES)}", directory)
            marker.touch()
    return directory / "node_modules"


@pytest.fixture
def project(tmp_path, node_modules):
    """A project directory with the TypeScript tools installed."""
    (tmp_path / "node_modules").symlink_to(node_modules)
    return tmp_path
