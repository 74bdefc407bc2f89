"""Gallery exceptions. `code` is stable, and part of the HTTP contract."""


class GalleryError(Exception):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code, self.detail = code, detail


class NotFound(GalleryError):
    def __init__(self, kind: str, hint: str) -> None:
        super().__init__(f"{kind}_not_found", f"There is no such {kind}. {hint}")


class Conflict(GalleryError):
    """The request contradicts what is stored."""


class Reembedding(GalleryError):
    """Some walks have no embedding from this model yet, so a search could miss the right person."""

    def __init__(self) -> None:
        super().__init__(
            "gallery_reembedding",
            "The gallery is being re-embedded for a new model. Retry shortly; GET /galleries shows the progress.",
        )
