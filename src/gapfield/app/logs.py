"""JSON-lines logging to standard error. Cell values and API keys are never logged."""

import logging
import sys
import traceback

import structlog


def configure_logs(level: str) -> None:
    """Route structlog events and standard-library log records through one JSON formatter."""
    shared_processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
    ]
    structlog.configure(
        processors=[*shared_processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*shared_processors, structlog.processors.format_exc_info],
            processor=structlog.processors.JSONRenderer(),
        )
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.getLogger("python_multipart").disabled = True  # it logs bytes of invalid bodies


def format_traceback(error: BaseException) -> str:
    """Format a traceback without the exception's message, which may contain cell values."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return "\n".join([frames + type(error).__name__, *getattr(error, "__notes__", ())])
