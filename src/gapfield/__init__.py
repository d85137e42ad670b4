"""Classify records with missing fields."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gapfield.core.estimator.classifier import GapfieldClassifier, GapfieldWarning, load

__version__ = "0.3.0"
__all__ = ["GapfieldClassifier", "GapfieldWarning", "load"]


def __getattr__(name: str) -> object:
    """Import the estimator lazily, because the commands and the service need no scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module 'gapfield' has no attribute {name!r}")
    try:
        from gapfield.core.estimator import classifier
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in ("sklearn", "threadpoolctl"):
            raise
        message = f"gapfield.{name} requires scikit-learn. Install gapfield[sklearn]."
        raise ModuleNotFoundError(message, name=error.name) from None
    return getattr(classifier, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
