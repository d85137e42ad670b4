"""The interface of a method. A new method is one package, and one entry in `METHODS`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, TypeVar, runtime_checkable

from pydantic import BaseModel, ConfigDict, ValidationError

from gapfield.core.arrays import Arrays, Doubles, Indices
from gapfield.core.errors import DamagedModelError
from gapfield.core.progress import ProgressCallback
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.schema import Schema
from gapfield.core.validation.cross_validation import HeldOutPredictions

Parameters = Mapping[str, bool | int | float | str]
OptionsT = TypeVar("OptionsT", bound="MethodOptions")


class MethodOptions(BaseModel):
    """The options of one method. An option that is `None` is tuned by validation."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def resolve_names(self, schema: Schema) -> Self:
        """Return the options to fit with. Raise `InputError` if they do not suit the table."""
        return self


class Classifier(Protocol):
    """A fitted method: plain arrays, and the kernels that predict from them."""

    options: ClassVar[type[MethodOptions]]
    revision: ClassVar[int]
    """Part of the model id. Increment it when the same input would give a different model."""

    @classmethod
    def fit(cls, samples: Samples, options: Any, progress: ProgressCallback) -> "FitResult":
        """Fit deterministically. `options` is an instance of `cls.options`."""

    @classmethod
    def restore(cls, space: FeatureSpace, parameters: Parameters, arrays: Arrays) -> Self:
        """Rebuild from untrusted storage. Raise `DamagedModelError` for any invalid input."""

    @property
    def parameters(self) -> Parameters:
        """The supplied and tuned options, for the card and for `restore`."""

    @property
    def arrays(self) -> Arrays:
        """The remaining state that `restore` needs."""

    @property
    def seconds_per_query(self) -> float:
        """The single-core time of a complete query, estimated from the model's size.

        It determines batch parallelism, deadline checks and an explanation's prediction budget.
        """

    def predict_memberships(self, queries: Doubles) -> Doubles:
        """Return finite rows that sum to 1, for unscaled queries with an observed feature.

        Thread-safe and single-threaded. A query's result does not depend on its batch.
        """


@runtime_checkable
class RowClassifier(Protocol):
    """A classifier whose sources are training rows, which its model therefore contains."""

    @property
    def source_row_indices(self) -> Indices:
        """The training row index of each source."""

    def compute_pulls(self, query: Doubles) -> Doubles:
        """Return each source's fraction of the pull on `query`, which may be all NaN."""


@dataclass(frozen=True)
class FitResult:
    classifier: Classifier
    held_out: HeldOutPredictions
    """Predictions for rows that were excluded from both fitting and tuning."""
    importance: Doubles | None = None
    """Feature importance, computed with the fold models that predicted `held_out`."""


def restore_options(options_class: type[OptionsT], parameters: Parameters) -> OptionsT:
    """Validate stored parameters, which must set every field of `options_class`."""
    if missing := [name for name in options_class.model_fields if parameters.get(name) is None]:
        raise DamagedModelError(f"Required parameter '{min(missing)}' is missing.")
    try:
        return options_class.model_validate(parameters)
    except ValidationError as error:
        detail = error.errors()[0]
        raise DamagedModelError(
            f"Invalid parameter '{detail['loc'][0]}': {detail['msg']}, got {detail['input']!r:.80}."
        ) from error
