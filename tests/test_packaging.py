"""Checks of the wheel's contents, the declared dependencies, the lock file and the Dockerfile."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.slow
def test_wheel_contains_all_source_files(tmp_path):
    ignore_build_artifacts = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=ignore_build_artifacts)
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    sources = {str(path.relative_to(tmp_path / "src")) for path in files}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)

    build_script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_script], cwd=tmp_path, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def iter_imported_packages(directory):
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("directory", "extras"),
    [
        ("src", ["plot", "sklearn"]),
        ("tests", ["plot", "sklearn", "test"]),
        ("benchmarks", ["plot", "sklearn", "test", "benchmark"]),
    ],
)
def test_all_imports_are_declared_dependencies(directory, extras):
    groups = [PROJECT["dependencies"], *map(PROJECT["optional-dependencies"].get, extras)]
    declared = {canonicalize_name(Requirement(line).name) for group in groups for line in group}
    # For a package that is not installed, the distribution name defaults to the import name.
    providers = {"faiss": ["faiss-cpu"]} | packages_distributions()
    first_party = {"gapfield", "tests", "benchmarks"}
    if directory == "benchmarks":  # benchmarks/raw/peers.py runs in an environment of its own.
        declared |= {"autogluon", "skrub"}

    undeclared = [
        package
        for package in set(iter_imported_packages(directory))
        - first_party
        - sys.stdlib_module_names
        if declared.isdisjoint(map(canonicalize_name, providers.get(package, [package])))
    ]
    assert not undeclared


def test_lock_file_pins_all_dependencies():
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.M))

    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != PROJECT["name"]:
                pin = pins.get(canonicalize_name(requirement.name))
                assert pin, f"Run scripts/lock for {requirement}"
                assert pin in requirement.specifier, f"Run scripts/lock for {requirement}"


@pytest.mark.slow
def test_dockerfile_compile_step_succeeds():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text()
    [script] = re.findall(r'^RUN python -c "(.+)"$', dockerfile, re.M)

    subprocess.run([sys.executable, "-P", "-c", script], check=True)
