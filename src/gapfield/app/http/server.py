"""Creates the ASGI application and runs it under uvicorn, in one or more processes."""

import asyncio
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import cast

import pyarrow
import structlog
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from gapfield import __version__
from gapfield.app.errors import StoreFullError, StoreUnavailableError
from gapfield.app.http import routers
from gapfield.app.http.connection import Connection, ConnectionLimits
from gapfield.app.http.gateway import Gateway
from gapfield.app.http.metrics import Metrics
from gapfield.app.http.openapi import build_document
from gapfield.app.http.request_body import BodyReader
from gapfield.app.http.response_body import BodyWriter
from gapfield.app.http.responses import build_error_response
from gapfield.app.http.supervisor import SnapshotExchange, Supervisor
from gapfield.app.http.v2.router import inference_router
from gapfield.app.http.v2.tensors import warm_up_kernels
from gapfield.app.logs import configure_logs, format_traceback
from gapfield.app.process import configure_malloc, raise_file_limit
from gapfield.app.service.service import Service
from gapfield.app.service.warm_up import warm_up
from gapfield.app.settings import Settings, is_loopback
from gapfield.app.store import open_store
from gapfield.core.errors import GapfieldError, InputError
from gapfield.core.threads import count_available_cores

ROUTERS = (
    routers.prediction_router,  # first, because routes are matched in order
    inference_router,
    routers.model_router,
    routers.alias_router,
    routers.preview_router,
    routers.monitoring_router,
    routers.console_router,
)
HANDLED_EXCEPTIONS = (GapfieldError, HTTPException, RequestValidationError, Exception)
CONNECTION_FD_FRACTION = 0.7
"""Of the file descriptor limit. The remainder is for the store, workers and spooled bodies."""
WARM_UP = partial(warm_up, warm_up_kernels)
log = structlog.get_logger()


def create_application(service: Service, exchange: SnapshotExchange | None = None) -> Gateway:
    body_reader = BodyReader(service.settings)
    body_writer = BodyWriter(service.settings.max_bytes_in_flight)
    metrics = Metrics(
        service, lambda: body_reader.bytes_in_flight + body_writer.bytes_in_flight, exchange
    )

    @asynccontextmanager
    async def run_background_tasks(_: FastAPI) -> AsyncIterator[None]:
        try:
            async with service.run_background_tasks(), asyncio.TaskGroup() as group:
                coroutines = metrics.publish_periodically(), body_reader.enforce_timeouts()
                tasks = [group.create_task(coroutine) for coroutine in coroutines]
                yield
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as errors:
            log.critical("fault", trace=format_traceback(errors.exceptions[0]))
            os._exit(1)  # otherwise uvicorn would keep serving without a store lease

    app = FastAPIOffline(
        title="gapfield",
        version=__version__,
        description="Classifies records with missing fields.",
        redoc_url=None,
        redirect_slashes=False,
        lifespan=run_background_tasks,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(HANDLED_EXCEPTIONS, _handle_exception),
    )
    app.state.service, app.state.body_reader, app.state.metrics = service, body_reader, metrics
    app.openapi = partial(build_document, app)  # type: ignore[method-assign]
    documentation_routes, app.router.routes = app.router.routes, []
    for router in ROUTERS:
        app.include_router(router)
    app.router.routes += documentation_routes  # last, because routes are matched in order
    return Gateway(app, service, metrics, body_writer)


async def _handle_exception(request: Request, exception: Exception) -> Response:
    return build_error_response(exception, request.scope["path"])


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM, then shut down gracefully."""
    if not (is_loopback(settings.host) or settings.has_keys or settings.no_auth):
        raise InputError(
            f"The host {settings.host} is not a loopback address and no keys are set, so any "
            "client could read and delete models. Set GAPFIELD_ADMIN_KEYS, or pass --no-auth if "
            "a proxy or firewall controls access."
        )
    configure_logs(settings.log_level)
    # uvicorn re-raises the signal after shutdown. Exit then without joining the remaining threads.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: os._exit(0))
    _check_store(settings)
    with _create_listener(settings) as listener:
        host, port = listener.getsockname()[:2]
        log.info("listening", url=f"http://{f'[{host}]' if ':' in host else host}:{port}")
        if settings.workers == 1:
            uvicorn.Server(_build_config(settings, None)).run([listener])
            return
        # `uvicorn.run` supports several workers only for an import string, which has no arguments.
        parent_socket, child_socket = socket.socketpair()
        Supervisor(_build_config(settings, child_socket), listener, parent_socket).run()


def _check_store(settings: Settings) -> None:
    """Raise for a permanently unusable store. An unreachable or full one may recover."""
    with (
        closing(open_store(settings.store)) as store,
        suppress(StoreUnavailableError, StoreFullError),
    ):
        if not settings.allow_volatile_store:
            store.require_durability()
        for warning in store.check_configuration():
            log.warning("store_unsafe", detail=warning)


def _create_listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on port {settings.port}: {error.strerror}.") from None


def _build_config(settings: Settings, control_socket: socket.socket | None) -> uvicorn.Config:
    fd_count = int(raise_file_limit() * CONNECTION_FD_FRACTION)
    max_connections = min(settings.max_connections, fd_count)
    limits = ConnectionLimits(max_connections, settings.upload_pause_seconds)
    return uvicorn.Config(
        partial(_initialize_process, settings, control_socket),
        factory=True,
        workers=settings.workers,
        lifespan="on",
        http=cast(type[Connection], partial(Connection, limits)),
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=settings.shutdown_seconds,
        timeout_worker_healthcheck=60,
    )


def _initialize_process(settings: Settings, control_socket: socket.socket | None) -> Gateway:
    configure_logs(settings.log_level)
    configure_malloc()
    pyarrow.set_cpu_count(count_available_cores())  # its default ignores a container's CPU limit
    service = Service(settings, WARM_UP)
    threading.Thread(target=_monitor_supervisor, daemon=True).start()
    return create_application(service, SnapshotExchange(control_socket) if control_socket else None)


def _monitor_supervisor() -> None:
    """Shut this process down when its supervisor exits."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        signal.raise_signal(signal.SIGTERM)
