"""Admission control, cancellation, and the worker pools for GIL-bound or memory-intensive tasks.

Workers start on demand and exit when idle. A task that is cancelled or times out is stopped by
killing its worker.

A library's process pool would start workers from a second interpreter, which uses over 100 MB
when idle. This fork server is a fork of the server process itself.
"""

import asyncio
import gc
import operator
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self, TypeVar

import structlog

from gapfield.app.errors import BusyError, OutOfMemoryError
from gapfield.app.process import count_oom_kills, release_memory
from gapfield.app.service.worker_process import (
    TaskOutcome,
    fork_process,
    run_fork_server,
    send_message,
)
from gapfield.core.errors import GapfieldError, LimitError
from gapfield.core.progress import ProgressCallback

T = TypeVar("T")
CAN_FORK = sys.platform == "linux"  # macOS's system libraries are not fork-safe
WORKER_SCRIPT = "from gapfield.app.service.worker_process import main; main()"
WORKER_COMMAND = (sys.executable, "-P", "-c", WORKER_SCRIPT)  # -P omits "." from sys.path
FORKED_IDLE_SECONDS = 5
SPAWNED_IDLE_SECONDS = 300
"""A spawned worker takes seconds to start, so it is kept longer."""
GRACE_SECONDS = 0.1
"""How long a cancelled task may keep running. If it finishes in time, its worker is reused."""
CHANNEL_CLOSED_ERRORS = (EOFError, ConnectionError, pickle.UnpicklingError)
SOCKET_BUFFER_BYTES = 4 << 20
log = structlog.get_logger()


class Capacity:
    """A non-blocking semaphore for the event loop. `variable` is the setting behind `limit`."""

    def __init__(self, limit: int, unit: str, variable: str) -> None:
        self.limit = limit
        self.used = 0
        self._error_message = (
            f"The service is at its limit of {limit:,} {unit} ({variable}). Retry the request."
        )

    def acquire(self, amount: int = 1) -> None:
        if self.used + amount > self.limit:
            raise BusyError(self._error_message)
        self.used += amount

    def release(self, amount: int = 1) -> None:
        self.used -= amount

    @contextmanager
    def hold_slot(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()


class Interruptible:
    """A `with` block that another task can cancel, specifying the exception that it raises."""

    _task: asyncio.Task[Any] | None = None
    _error: Exception | None = None

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        task, error = self._task, self._error
        self._task = self._error = None
        if task and error and not task.uncancel() and error_type is asyncio.CancelledError:
            raise error from None

    def interrupt(self, error: Exception) -> None:
        if self._task and not self._error:
            self._error = error
            self._task.cancel()


@asynccontextmanager
async def interrupt_on_error(
    wait_for_error: Callable[[], Awaitable[Exception]],
) -> AsyncIterator[None]:
    """If `wait_for_error` returns before the block ends, cancel the block and raise the result."""

    async def interrupt_block() -> None:
        block.interrupt(await wait_for_error())

    with Interruptible() as block:
        watcher = asyncio.create_task(interrupt_block())
        try:
            yield
        finally:
            watcher.cancel()


class Worker:
    """The server's handle to one worker process. `process` is `None` for a forked worker."""

    def __init__(self, channel: socket.socket, process: subprocess.Popen[bytes] | None) -> None:
        self.idle_timeout = SPAWNED_IDLE_SECONDS if process else FORKED_IDLE_SECONDS
        self.context_ref: Callable[[], object] = lambda: None
        self.initial_oom_kill_count = count_oom_kills()
        self._channel = channel
        self._stream: Any = channel.makefile("rwb")
        self._process = process
        self._pid: int | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="worker")

    @property
    def is_alive(self) -> bool:
        try:
            return bool(self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def submit_task(
        self, task: Any, context: Any, arguments: tuple[Any, ...], progress: ProgressCallback | None
    ) -> asyncio.Future[TaskOutcome]:
        return asyncio.get_running_loop().run_in_executor(
            self._executor, self._exchange_messages, task, context, arguments, progress
        )

    def kill(self) -> None:
        if self._pid and self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        with suppress(OSError):  # unblocks the thread, and stops a worker that is still starting
            self._channel.shutdown(socket.SHUT_RDWR)
        self._executor.submit(self._release_resources)
        self._executor.shutdown(wait=False)

    def _exchange_messages(
        self, task: Any, context: Any, arguments: tuple[Any, ...], progress: ProgressCallback | None
    ) -> TaskOutcome:
        self._pid = self._pid or pickle.load(self._stream)
        new_context = None if self.context_ref() is context else context
        send_message(self._stream, (task, new_context, arguments, progress is not None))
        self.context_ref = weakref.ref(context)
        while not isinstance(message := pickle.load(self._stream), TaskOutcome):
            assert progress
            progress(message)
        return message

    def _release_resources(self) -> None:
        with self._channel, suppress(OSError):
            self._stream.close()
        if self._process:
            self._process.wait()


class WorkerFactory:
    """Starts the workers of all pools, and keeps idle ones for reuse.

    The constructor forks, so call it before starting threads or connecting to the store. The fork
    server calls `warm_up`, which is `None` if this process is already warm.
    """

    def __init__(self, warm_up: Callable[[], None] | None) -> None:
        self.started = asyncio.Event()
        self._idle_timers: dict[Worker, asyncio.TimerHandle] = {}
        self._parent_pipe_fd, _ = os.pipe()  # the write end stays open until this process exits
        self._control_socket: socket.socket | None = None
        if CAN_FORK:
            self._control_socket, child_socket = socket.socketpair()
            gc.freeze()  # or the next full collection would copy every shared page
            with child_socket:
                self._fork_server_pid = fork_process(
                    run_fork_server, child_socket, self._parent_pipe_fd, warm_up
                )
            self._control_socket.setblocking(False)

    async def wait_until_warm(self, warm_up: Callable[[], None]) -> None:
        """Wait for the fork server or, without one, spawn a worker and warm it up."""
        if self._control_socket:
            await asyncio.get_running_loop().sock_recv(self._control_socket, 16)
            return
        worker = self._start_worker()
        with suppress(*CHANNEL_CLOSED_ERRORS):  # `acquire_worker` skips dead workers
            await worker.submit_task(operator.call, warm_up, (), None)
        self.release_worker(worker)

    def acquire_worker(self, context: object) -> Worker:
        """Return an idle worker, preferably one that has `context` cached, or start a new one."""
        while self._idle_timers:
            worker = max(
                reversed(self._idle_timers), key=lambda worker: worker.context_ref() is context
            )
            self._idle_timers.pop(worker).cancel()
            if worker.is_alive:
                return worker
            worker.kill()
        try:
            return self._start_worker()
        except OSError as error:
            raise BusyError(f"Cannot start a worker process: {error.strerror}.") from None

    def release_worker(self, worker: Worker) -> None:
        loop = asyncio.get_running_loop()
        self._idle_timers[worker] = loop.call_later(worker.idle_timeout, self._stop_worker, worker)

    def _stop_worker(self, worker: Worker) -> None:
        del self._idle_timers[worker]
        worker.kill()
        if not self._idle_timers:  # the workers' request and response buffers are freed by now
            asyncio.get_running_loop().run_in_executor(None, release_memory)

    def _start_worker(self) -> Worker:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            child_fd = child_socket.fileno()
            for endpoint in (parent_socket, child_socket):
                with suppress(OSError):  # a large buffer transfers a batch in one write
                    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
            if self._control_socket:
                with suppress(ConnectionError):
                    socket.send_fds(self._control_socket, [b"."], [child_fd])
                    return Worker(parent_socket, None)
                log.warning("fork_server_ended", pid=self._fork_server_pid)
                os.waitpid(self._fork_server_pid, os.WNOHANG)
                self._control_socket = None
            command = [*WORKER_COMMAND, str(child_fd)]
            process = subprocess.Popen(command, stdin=self._parent_pipe_fd, pass_fds=[child_fd])
            return Worker(parent_socket, process)


class WorkerPool:
    """The queue for one type of task. Types have separate pools, so none can starve another.

    A task may wait `queue_timeout` seconds for a worker, then run for `timeout` seconds.
    Error messages name `timeout_variable` as the setting behind both.
    """

    def __init__(
        self,
        factory: WorkerFactory,
        max_workers: int,
        capacity: Capacity,
        timeout: float,
        timeout_variable: str,
        queue_timeout: float | None = None,
    ) -> None:
        self.capacity = capacity
        self._factory = factory
        self._semaphore = asyncio.Semaphore(max_workers)
        self._timeout = timeout
        self._queue_timeout = queue_timeout
        self._timeout_message = f"Timed out after {timeout:g} s ({timeout_variable})"

    async def run_task(self, task: Callable[..., T], context: object, *arguments: object) -> T:
        """Return `task(context, *arguments)`, computed in a worker.

        A worker caches its latest `context`, so consecutive requests transfer a model only once.
        """
        with self.capacity.hold_slot():
            return await self.run_admitted_task(task, context, arguments)

    async def run_admitted_task(
        self,
        task: Callable[..., T],
        context: object,
        arguments: tuple[object, ...],
        progress: ProgressCallback | None = None,
    ) -> T:
        """Run a task whose capacity the caller holds. `progress` is appended to its arguments."""
        await self._factory.started.wait()
        try:
            async with asyncio.timeout(self._queue_timeout):
                await self._semaphore.acquire()
        except TimeoutError:
            message = f"{self._timeout_message} waiting for a worker. Retry the request."
            raise BusyError(message) from None
        try:
            outcome = await self._run_in_worker(task, context, arguments, progress)
        finally:
            self._semaphore.release()
        if outcome.error:
            raise outcome.error
        result: T = outcome.result
        return result

    async def _run_in_worker(
        self, task: Any, context: Any, arguments: tuple[Any, ...], progress: ProgressCallback | None
    ) -> TaskOutcome:
        worker = self._factory.acquire_worker(context)
        future = worker.submit_task(task, context, arguments, progress)
        try:
            await asyncio.wait([future], timeout=self._timeout)
        except asyncio.CancelledError:
            await asyncio.wait([future], timeout=GRACE_SECONDS)
            raise
        finally:
            future.cancel()
            has_failed = future.cancelled() or future.exception()
            # A failed allocation can leave a library in an inconsistent state.
            if has_failed or isinstance(future.result().error, OutOfMemoryError):
                worker.kill()
            else:
                self._factory.release_worker(worker)
        if future.cancelled():
            raise LimitError(
                f"{self._timeout_message} running the task. Reduce the input size, or raise that "
                "setting."
            )
        if isinstance(future.exception(), CHANNEL_CLOSED_ERRORS):
            raise _report_worker_exit(worker)
        return future.result()


def _report_worker_exit(worker: Worker) -> GapfieldError:
    """Log an unexpected worker exit, and return the error for its task."""
    out_of_memory = count_oom_kills() > worker.initial_oom_kill_count
    log.warning("worker_ended", out_of_memory=out_of_memory)
    if out_of_memory:
        return OutOfMemoryError()
    return BusyError(
        "The worker process was killed or crashed. If it ran out of memory, use fewer rows or "
        "columns, or give the service more memory."
    )
