"""Converts every error to an RFC 9457 problem document with a stable `code`."""

from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, Self

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gaitdef.gallery.errors import Conflict, GalleryError, NotFound
from gaitdef.model.errors import VideoModelError, WalkError
from gaitdef.service.pipeline.stages import InvalidOptions
from gaitdef.service.schemas.responses import DrawnPass
from gaitdef.service.vocabulary import ID_PATTERN

MEDIA_TYPE = "application/problem+json"
CLOSE_HEADERS = {"Connection": "close"}
_GALLERY_STATUS = {"role_forbidden": 403, "not_a_candidate": 422, "storage_full": 507}
_FRAMEWORK_ERRORS = {
    400: ("bad_request", "The body cannot be parsed. Send well-formed JSON."),
    404: ("route_not_found", "There is no such route. /openapi.json lists them."),
    405: ("method_not_allowed", "This route does not take that method. /openapi.json lists those it does."),
}


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="Stable: branch on this.", examples=["subject_not_found"])
    detail: str = Field(description="The cause and the remedy, for a person.")
    pictures: list[DrawnPass] | None = Field(None, description="For a refused walk, if the query asked for them.")


class Problem(HTTPException):
    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        retry_header = {"Retry-After": "1"} if status in (429, 503) else {}
        super().__init__(status, detail, {**retry_header, **(headers or {})})
        self.code = code
        self._pictures: list[DrawnPass] | None = None

    def with_pictures(self, pictures: list[DrawnPass]) -> Self:
        self._pictures = pictures
        return self

    def response(self) -> Response:
        status = self.status_code
        document = ProblemDocument(title=HTTPStatus(status).phrase, status=status, code=self.code, detail=self.detail)
        document.pictures = self._pictures
        return Response(
            document.model_dump_json(exclude=None if self._pictures else {"pictures"}), status, self.headers, MEDIA_TYPE
        )


def create_validation_problem(errors: Iterable[Mapping[str, Any]]) -> Problem:
    """Returns a 422 problem that names the invalid fields in `errors`, but never their values."""
    messages = [f"{_format_location(error['loc'])}: {_reword_message(error['msg'])}" for error in errors]
    return Problem(422, "invalid_request", "; ".join(messages[:5]) + ".")


def _format_location(location: Sequence[object]) -> str:
    field_path = location[1:] if len(location) > 1 and location[0] in ("body", "header", "path", "query") else location
    return ".".join(ascii(part).strip("'")[:40] for part in field_path)


def _reword_message(message: str) -> str:
    """Returns Pydantic's `message`, with any regular expression replaced by a description."""
    if ID_PATTERN in message:
        return "use 1 to 128 letters, digits and _ . : - with no spaces"
    if message.startswith("String should match pattern"):
        return "it has a character that is not allowed there, or is not in the documented form"
    return message.removeprefix("Value error, ")


def convert_to_problem(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case WalkError(code="unsupported_format"):
            return Problem(415, error.code, error.detail)
        case WalkError():
            return Problem(413 if error.code.endswith("_too_large") else 422, error.code, error.detail)
        case VideoModelError():
            return Problem(503, "video_models_missing", str(error))
        case NotFound():
            return Problem(404, error.code, error.detail)
        case Conflict():
            return Problem(409, error.code, error.detail)
        case GalleryError():
            return Problem(_GALLERY_STATUS.get(error.code, 503), error.code, error.detail)
        case RequestValidationError(body=bytes()):  # FastAPI parses only what is labelled as JSON
            return Problem(422, "invalid_request", "Send the body as JSON, with 'Content-Type: application/json'.")
        case RequestValidationError():
            return create_validation_problem(error.errors())
        case InvalidOptions():
            return create_validation_problem(
                {**field_error, "loc": ("body", *field_error["loc"])} for field_error in error.faults
            )
        case ClientDisconnect():
            return Problem(400, "upload_cut", "The connection closed before the answer was ready. Send it again.")
        case HTTPException():
            code, detail = _FRAMEWORK_ERRORS.get(error.status_code, ("bad_request", error.detail))
            return Problem(error.status_code, code, detail, error.headers)
    # The server closes the connection after an unhandled error, so the client must be told not to use it again.
    return Problem(500, "internal_error", "The service failed. Its log has the cause; please report it.", CLOSE_HEADERS)


async def handle_error(_request: Request, error: Exception) -> Response:
    return convert_to_problem(error).response()


HANDLED_ERRORS = (
    HTTPException,
    WalkError,
    VideoModelError,
    GalleryError,
    InvalidOptions,
    RequestValidationError,
    ClientDisconnect,
    Exception,
)
