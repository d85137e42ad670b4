"""Entry points of the child processes: the workers and their fork server.

A worker runs one task at a time. It is forked from a process that has already imported all modules
and loaded the kernels, so it starts in milliseconds and shares that memory with the server.
"""

import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, NoReturn

from gapfield.app.errors import InternalError, OutOfMemoryError
from gapfield.app.logs import format_traceback
from gapfield.app.process import release_memory
from gapfield.core.errors import GapfieldError
from gapfield.core.progress import ProgressCallback

NICE_INCREMENT = 5
PROGRESS_STEP = 0.01
LONG_TASK_SECONDS = 1
"""Memory is released only after longer tasks, because page faults slow down the next task."""
PARENT_PIPE_FD = 0
"""Standard input is a pipe whose only writer is the server, so EOF means that the server exited."""


@dataclass(frozen=True)
class TaskOutcome:
    """The final message of a task. Progress messages, which are floats, may precede it."""

    result: Any = None
    error: Exception | None = None


def send_message(stream: BinaryIO, message: object) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def run_fork_server(
    control_socket: socket.socket, parent_pipe_fd: int, warm_up: Callable[[], None] | None
) -> None:
    """Fork a worker for each socket descriptor received on `control_socket`."""
    os.dup2(parent_pipe_fd, PARENT_PIPE_FD)
    signal.set_wakeup_fd(-1)
    os.closerange(3, control_socket.fileno())  # includes the server's listening socket
    os.closerange(control_socket.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    _ignore_termination_signals()
    if warm_up:
        # Compilation retains hundreds of megabytes, so a temporary child populates the cache.
        if os.waitpid(fork_process(_run_until_parent_exits, warm_up), 0)[1]:
            return
        warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps exited workers
    control_socket.send(b"ready")
    while channel_fds := socket.recv_fds(control_socket, 1, 1)[1]:
        with suppress(OSError):  # the server sees the channel close, and fails the request
            fork_process(_run_forked_worker, control_socket, channel_fds[0])
        os.close(channel_fds[0])


def fork_process(function: Callable[..., None], *arguments: object) -> int:
    """Call `function` in a child process, and return the child's pid."""
    pid = os.fork()
    if pid == 0:
        _call_and_exit(function, arguments)
    return pid


def main() -> None:
    """Run a spawned worker. The command-line argument is its channel's file descriptor."""
    _ignore_termination_signals()
    _call_and_exit(_run_until_parent_exits, (_serve_tasks, int(sys.argv[1])))


def _call_and_exit(function: Callable[..., None], arguments: tuple[object, ...]) -> NoReturn:
    try:
        function(*arguments)
        os._exit(0)
    finally:
        os._exit(1)


def _ignore_termination_signals() -> None:
    """A signal to the process group must not abort the tasks that a graceful shutdown awaits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _run_forked_worker(control_socket: socket.socket, channel_fd: int) -> None:
    control_socket.close()
    _run_until_parent_exits(_serve_tasks, channel_fd)


def _run_until_parent_exits(function: Callable[..., None], *arguments: object) -> None:
    """Call `function`, but exit immediately if the server process exits."""

    def exit_on_eof() -> None:
        os.read(PARENT_PIPE_FD, 1)
        os._exit(1)

    threading.Thread(target=exit_on_eof, daemon=True).start()
    function(*arguments)


def _serve_tasks(channel_fd: int) -> None:
    os.nice(NICE_INCREMENT)
    faulthandler.enable()
    with suppress(OSError):  # Linux's OOM killer should select a worker before the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel = socket.socket(fileno=channel_fd)
    reader, writer = channel.makefile("rb"), channel.makefile("wb")
    send_message(writer, os.getpid())
    context = None
    while True:
        task, new_context, arguments, reports_progress = pickle.load(reader)
        start_time = monotonic()
        context = new_context or context
        if reports_progress:
            arguments += (_make_progress_callback(writer),)
        send_message(writer, _run_task(task, context, arguments))
        del task, arguments
        if monotonic() - start_time > LONG_TASK_SECONDS:
            gc.collect()
            release_memory()


def _run_task(task: Any, context: Any, arguments: tuple[Any, ...]) -> TaskOutcome:
    try:
        return TaskOutcome(task(context, *arguments))
    except GapfieldError as error:
        return TaskOutcome(error=error)
    except MemoryError:
        return TaskOutcome(error=OutOfMemoryError())
    except Exception as error:
        internal_error = InternalError()
        internal_error.add_note(format_traceback(error))
        return TaskOutcome(error=internal_error)


def _make_progress_callback(writer: BinaryIO) -> ProgressCallback:
    last_progress = 0.0
    lock = threading.Lock()

    def report_progress(progress: float) -> None:
        nonlocal last_progress
        with lock:
            if progress >= last_progress + PROGRESS_STEP:
                last_progress = progress
                send_message(writer, float(progress))

    return report_progress
