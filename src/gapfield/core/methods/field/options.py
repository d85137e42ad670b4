"""The options of `gfc` and `efc`."""

from typing import Annotated, Literal

from pydantic import Field

from gapfield.core.methods.protocol import MethodOptions

MAX_Q = 1e6


class GfcOptions(MethodOptions):
    p: float | None = Field(None, ge=0.01, le=1_000, description="The order of the distance.")
    falloff: float | None = Field(
        None, gt=0, le=1_000, description="The potential is proportional to distance^-falloff."
    )
    step: float | None = Field(
        None, ge=1e-9, le=1_000, description="The minimum stride, and the minimum distance."
    )
    max_steps: int | None = Field(
        None, ge=0, le=1_000, description="0 predicts from the initial position."
    )
    missing_features: Literal["class_mean", "redistribute", "drop"] = "class_mean"
    missing_labels: Literal["redistribute", "gravity", "drop"] = "redistribute"
    missing_queries: Literal["reduce", "mean"] = "reduce"
    calibrate: bool = Field(True, description="Calibrate the memberships, preserving the label.")
    answer: Literal["potential", "source"] | None = Field(
        None, description="`source` gives a complete query the label of the source that it reaches."
    )


class EfcOptions(GfcOptions):
    q: Literal["corners", "balance"] | Annotated[float, Field(gt=0, le=MAX_Q)] = Field(
        "corners", description="The strength of attraction relative to repulsion."
    )
