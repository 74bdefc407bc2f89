"""A typed client for the gaitdef service. It needs no PyTorch. docs/client.md describes it."""

from gaitdef.client.errors import (
    Conflict,
    Forbidden,
    GaitdefError,
    NotFound,
    Refused,
    Unauthorized,
    Unavailable,
    Unreachable,
)
from gaitdef.client.transports import AsyncClient, Client

__all__ = [
    "AsyncClient",
    "Client",
    "Conflict",
    "Forbidden",
    "GaitdefError",
    "NotFound",
    "Refused",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
]
