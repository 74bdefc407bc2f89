"""The client's errors. Branch on the class, or on `code`."""

from collections.abc import Mapping
from typing import Any

import httpx


class GaitdefError(Exception):
    """Its text gives the cause and the remedy. `problem` is the service's whole answer, if it gave one."""

    def __init__(self, code: str, detail: str, problem: Mapping[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.code, self.detail, self.problem = code, detail, problem or {}


class Refused(GaitdefError):
    """The walk or an option cannot be used, so sending it again will not help."""


class Unauthorized(GaitdefError):
    """The key is missing, unknown or revoked."""


class Forbidden(GaitdefError):
    """The key's role or galleries do not allow this."""


class NotFound(GaitdefError):
    pass


class Conflict(GaitdefError):
    """The request contradicts what is stored, and changed nothing."""


class Unavailable(GaitdefError):
    """The service is overloaded, or cannot work just now."""


class Unreachable(Unavailable):
    """No answer came. A change that was asked for may have been made."""


_BY_STATUS: dict[int, type[GaitdefError]] = {
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    **dict.fromkeys((400, 413, 415, 422), Refused),
    **dict.fromkeys((408, 429, 503, 507), Unavailable),
}


def parse_error(response: httpx.Response) -> GaitdefError:
    if response.headers.get("content-type") != "application/problem+json":
        kind = Unreachable if response.status_code in (502, 503, 504) else GaitdefError  # those come from a proxy
        detail = f"{response.url.netloc.decode()} answered {response.status_code}, not as gaitdef does. Check its URL."
        return kind("failed", detail)
    problem = response.json()
    return _BY_STATUS.get(response.status_code, GaitdefError)(problem["code"], problem["detail"], problem)
