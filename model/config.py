"""The base of every stored or user-written configuration."""

from pydantic import BaseModel, ConfigDict


class Config(BaseModel):
    """An immutable configuration that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
