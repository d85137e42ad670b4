"""Starts the servers under comparison, pinned to one core."""

import json
import os
import pickle
import signal
import subprocess
import sys
import venv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil
from platformdirs import user_cache_path

import gapfield
from gapfield.core.samples import Samples
from tests.redis_servers import HOST, reserve_port, wait_until
from tests.servers import GAPFIELD_COMMAND, Server

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
TASKSET_PREFIX = ("taskset", "-c", str(SERVER_CORE))

MLSERVER_TRAINING_SCRIPT = """
import joblib, numpy
from sklearn.ensemble import HistGradientBoostingClassifier
model = HistGradientBoostingClassifier(early_stopping=False)
joblib.dump(model.fit(numpy.load("values.npy"), numpy.load("labels.npy")), "model.joblib")
"""


class Endpoint(NamedTuple):
    url: str
    pid: int


def get_cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and its live descendants."""
    total, parent = 0.0, psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def create_minimal_server(directory: Path) -> Server:
    """Return a server that runs on one core, without pandas and SciPy.

    pyarrow and numba import those if they are installed. The baselines require them, but a default
    installation of gapfield does not have them.
    """
    (site_packages := directory / "packages").mkdir()
    for path in Path(np.__file__).parents[1].iterdir():
        if not path.name.startswith(("pandas", "scipy")):
            (site_packages / path.name).symlink_to(path)
    python_path = f"PYTHONPATH={Path(gapfield.__file__).parents[1]}:{site_packages}"
    python, *arguments = GAPFIELD_COMMAND
    return Server(directory, (*TASKSET_PREFIX, "env", python_path), (python, "-S", *arguments))


@contextmanager
def run_baseline(directory: Path, *model: object) -> Iterator[Endpoint]:
    path, port = directory / "baseline.pickle", reserve_port()
    path.write_bytes(pickle.dumps(model))
    command = [sys.executable, "-m", "benchmarks.http.baseline_server", str(path), str(port)]
    with _run_process(command, f"http://{HOST}:{port}/docs") as pid:
        yield Endpoint(f"http://{HOST}:{port}/predict", pid)


@contextmanager
def run_mlserver(directory: Path, samples: Samples) -> Iterator[Endpoint]:
    """Serve a scikit-learn classifier that accepts NaN, in MLServer's fastest configuration."""
    bin_directory, port = _install_mlserver() / "bin", reserve_port()
    np.save(directory / "values.npy", samples.values)
    np.save(directory / "labels.npy", samples.labels)
    subprocess.run(
        [bin_directory / "python", "-c", MLSERVER_TRAINING_SCRIPT], cwd=directory, check=True
    )
    server_settings = {"host": HOST, "http_port": port, "grpc_port": reserve_port()}
    server_settings |= {"parallel_workers": 0, "debug": False, "metrics_endpoint": None}
    model_settings = {"name": "m", "implementation": "mlserver_sklearn.SKLearnModel"}
    model_settings["parameters"] = {"uri": "."}
    (directory / "settings.json").write_text(json.dumps(server_settings))
    (directory / "model-settings.json").write_text(json.dumps(model_settings))
    model_url = f"http://{HOST}:{port}/v2/models/m"
    with _run_process(
        [bin_directory / "mlserver", "start", directory], f"{model_url}/ready", directory
    ) as pid:
        yield Endpoint(f"{model_url}/infer", pid)


def _install_mlserver() -> Path:
    """Return a separate virtual environment, since MLServer pins conflicting versions."""
    directory = user_cache_path("gapfield") / "mlserver"
    if not (directory / "bin" / "mlserver").exists():
        venv.create(directory, with_pip=True)
        command = [directory / "bin" / "pip", "install", "--quiet", "mlserver", "mlserver-sklearn"]
        subprocess.run(command, check=True)
    return directory


@contextmanager
def _run_process(command: list, health_url: str, cwd: Path | None = None) -> Iterator[int]:
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([*TASKSET_PREFIX, *command], cwd=cwd, process_group=0, **redirects)

    def is_ready() -> bool:
        assert process.poll() is None, f"{command} exited with status {process.returncode}"
        with suppress(httpx.TransportError):
            return httpx.get(health_url, trust_env=False).is_success
        return False

    try:
        wait_until(is_ready, 120)
        yield process.pid
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
