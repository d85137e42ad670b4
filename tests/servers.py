"""A real `gapfield serve` process on a free loopback port."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.redis_servers import HOST, reserve_port, wait_until

GAPFIELD_COMMAND = (sys.executable, "-P", "-c", "from gapfield.app.cli import main; main()")
COMPILE_TIMEOUT_SECONDS = 600
UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.getuid() == 0 else ()
"""A command prefix. Without capabilities, file permissions also apply to root."""


def build_environment(**settings):
    """Return the environment variables for a process that has only these settings."""
    variables = {name: value for name, value in os.environ.items() if "GAPFIELD_" not in name}
    return variables | {f"GAPFIELD_{name.upper()}": str(value) for name, value in settings.items()}


def measure_process_memory(pid):
    """Return the proportional set size (PSS) of a process and its descendants, in bytes.

    File-backed pages count once, in full. Linux would divide them among all processes that use
    numpy, including the measuring process.
    """
    anonymous_bytes, file_bytes = 0, 0
    for process_id in [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]:
        with suppress(OSError, KeyError):  # a worker has just exited
            text = Path(f"/proc/{process_id}/smaps_rollup").read_text()
            sizes = {name: int(size) << 10 for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
            anonymous_bytes += sizes["Pss_Anon"]
            file_bytes = max(file_bytes, sizes["Rss"] - sizes["Anonymous"])
    return anonymous_bytes + file_bytes


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):  # an idle worker has exited
            os.kill(pid, signal_number)


class Server:
    """`store` is a URL or a directory for SQLite. Keyword arguments are settings, in lower case."""

    def __init__(self, store, prefix=(), command=GAPFIELD_COMMAND, **settings):
        self.store = f"sqlite:///{store / 'models.db'}" if isinstance(store, Path) else store
        self.port = reserve_port()
        self.url = f"http://{HOST}:{self.port}"
        self.settings = {"store": self.store, "port": self.port, **settings}
        self.command = [*prefix, *command]
        self.client = self.create_client(str(settings.get("admin_keys", "")).split(",")[0])
        self._log_file = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._log_file.close()

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return Path(self._log_file.name).read_text()

    def get_events(self, name):
        lines = (json.loads(line) for line in self.log.splitlines() if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def create_client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=COMPILE_TIMEOUT_SECONDS, trust_env=False
        )

    def begin_post(self, path, content_length, partial_body, media_type="application/json"):
        """Send `partial_body` of a `content_length`-byte body, and return the open connection."""
        connection = socket.create_connection((HOST, self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {content_length}\r\n"
        connection.sendall(f"{head}Content-Type: {media_type}\r\n\r\n".encode() + partial_body)
        return connection

    def start(self, wait=True):
        self.process = subprocess.Popen(
            [*self.command, "serve"],
            env=build_environment(**self.settings),
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=self._log_file,
            process_group=0,
        )
        if wait:
            wait_until(self.is_ready, COMPILE_TIMEOUT_SECONDS)

    def is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.client.get("/health/ready").is_success

    def list_child_pids(self):
        """Return the pids of all descendants of the main process."""
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    def list_worker_pids(self):
        """Return the pids of the workers that the fork server has started."""
        direct_pids = {child.pid for child in psutil.Process(self.pid).children()}
        return [pid for pid in self.list_child_pids() if pid not in direct_pids]

    def measure_memory(self):
        return measure_process_memory(self.pid)

    @contextmanager
    def pause_workers(self):
        """Pause the workers and the fork server, so that no new worker starts."""
        pids = self.list_child_pids()
        _send_signal(pids, signal.SIGSTOP)
        try:
            yield
        finally:
            _send_signal(pids, signal.SIGCONT)

    def pause_busy_worker(self):
        """Pause the running worker, so that its task never finishes, and return its process."""

        def find_busy_worker():
            with suppress(psutil.NoSuchProcess):
                workers = map(psutil.Process, self.list_worker_pids())
                return next(
                    (worker for worker in workers if worker.status() == psutil.STATUS_RUNNING), None
                )

        worker = wait_until(find_busy_worker)
        worker.suspend()
        return worker

    def stop(self):
        """Shut down gracefully, and return the exit status."""
        self.process.terminate()
        return self.process.wait(COMPILE_TIMEOUT_SECONDS)

    def kill(self):
        """Send SIGKILL to every process of the service."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()

    def kill_main_process(self):
        """Send SIGKILL to the main process only."""
        self.process.kill()
        self.process.wait()
