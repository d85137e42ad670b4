"""The installed wheel, run with restricted permissions and conflicting package names."""

import os
import shlex
import shutil
import site
import sysconfig
from pathlib import Path

import pytest

import gapfield
from gapfield.core.kernels import compiler
from tests.api_helpers import fit_records, get_labels, make_patients, request_predictions
from tests.clients.runners import run_script, run_unchecked
from tests.pumps import NEW_PUMPS, PUMPS
from tests.servers import UNPRIVILEGED, Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def venv(tmp_path_factory, pytestconfig):
    """A read-only virtual environment with the wheel, sharing this environment's dependencies."""
    directory = tmp_path_factory.mktemp("wheel")
    run_script(f"cp -r src pyproject.toml README.md '{directory}'", pytestconfig.rootpath)
    run_script("python -m venv --without-pip venv", directory)
    run_script("python -m pip wheel --no-deps --no-index --no-build-isolation .", directory)
    run_script(
        "python -m pip --python venv/bin/python install --no-deps --no-index *.whl", directory
    )
    (get_site_packages(directory / "venv") / "dependencies.pth").write_text(
        "\n".join(site.getsitepackages())
    )
    run_script("rm -r src build && chmod -R a-w venv", directory)
    yield directory / "venv"
    run_script("chmod -R u+w venv", directory)


def get_site_packages(venv):
    return Path(sysconfig.get_path("purelib", vars={"base": venv}))


def copy_kernel_cache(cache):
    """Copy the compiled kernels, which saves a minute of compilation."""
    for package in Path(gapfield.__file__).parent.rglob("__init__.py"):
        name = f"kernels-{compiler.compute_source_digest(package.parent)}"
        if (compiled := compiler.get_cache_directory() / name).exists():
            shutil.copytree(compiled, cache / name, dirs_exist_ok=True)


def build_user_prefix(directory, **variables):
    """Return a command prefix that runs unprivileged in `directory` with a clean environment."""
    unset_names = ("PYTHONPATH", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME")
    assignments = (f"{name}={value}" for name, value in variables.items())
    change_directory = ("sh", "-c", 'cd "$0" && exec "$@"', str(directory))
    return [
        *UNPRIVILEGED,
        *change_directory,
        "env",
        *(f"-u{name}" for name in unset_names),
        *assignments,
    ]


def assert_serves(store, venv, prefix):
    assert run_unchecked(
        shlex.join([*prefix, "touch", f"{get_site_packages(venv)}/file"]), venv
    ).returncode
    with Server(store, prefix=prefix, command=[venv / "bin/gapfield"]) as server:
        card = fit_records(server.client, make_patients())
        assert get_labels(
            request_predictions(server.client, card, [{"age": 75, "chol": None}])
        ) == ["ill"]


@pytest.mark.usefixtures("server")  # which compiles the kernels
@pytest.mark.parametrize("on_path", [False, True], ids=["working_directory", "pythonpath"])
def test_user_packages_named_app_and_core_are_not_imported(venv, tmp_path, on_path):
    for name in ("app", "core"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(
            "raise SystemExit('imported the wrong module')"
        )
    copy_kernel_cache(tmp_path / ".cache/gapfield")
    prefix = build_user_prefix(tmp_path, HOME=tmp_path, PYTHONPATH=tmp_path if on_path else "")
    assert_serves(tmp_path, venv, prefix)


@pytest.mark.usefixtures("server")
def test_read_only_home_directory(venv, tmp_path):
    (home := tmp_path / "home").mkdir(0o500)
    (cache := tmp_path / f"gapfield-{os.getuid()}").mkdir(0o700)
    copy_kernel_cache(cache)
    prefix = build_user_prefix(home, HOME=home, TMPDIR=tmp_path)
    assert_serves(tmp_path, venv, prefix)
    command = [*prefix, venv / "bin/gapfield", "predict", PUMPS, NEW_PUMPS, "--target", "condition"]
    assert "P0401" in run_script(shlex.join(map(str, [*command, "--keep", "pump_id"])), home)


@pytest.mark.usefixtures("server")
def test_python_loads_model_saved_by_cli(venv, tmp_path):
    copy_kernel_cache(tmp_path / ".cache/gapfield")
    prefix = build_user_prefix(tmp_path, HOME=tmp_path)
    command = [venv / "bin/gapfield", "fit", PUMPS, "--target", "condition", "--output", "model"]
    run_script(shlex.join(map(str, [*prefix, *command])), tmp_path)
    program = (
        "import gapfield as g; print(g.__file__, g.load('model').predict([{'vibration': 8.1}]))"
    )
    source, label = run_script(
        shlex.join([*prefix, f"{venv}/bin/python", "-c", program]), tmp_path
    ).split()
    assert (Path(source).is_relative_to(venv), label) == (True, "['failing']")


def test_world_writable_cache_is_not_used(venv, tmp_path):
    (shared := tmp_path / f"gapfield-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    prefix = build_user_prefix(tmp_path, HOME=venv, TMPDIR=tmp_path)
    program = "from gapfield.core.kernels import compiler; print(compiler.get_cache_directory())"
    actual_directory = Path(
        run_script(shlex.join([*prefix, f"{venv}/bin/python", "-c", program]), tmp_path).strip()
    )
    assert actual_directory.is_relative_to(tmp_path)
    assert not actual_directory.is_relative_to(shared)
