"""Every route of the service. Each method is named after its `operationId` in /openapi.json."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Literal, Unpack

from gaitdef.client import replies
from gaitdef.client.calls import Call, Recording, Walk, build_multipart_files, build_path, endpoint, listing
from gaitdef.client.options import (
    AuditFilter,
    CameraChanges,
    EnrolOptions,
    GalleryChanges,
    JobFilter,
    JobOptions,
    SearchOptions,
    SightingFilter,
    VideoOptions,
    WalkOptions,
)

DEFAULT = "default"


def _subject(gallery: str, subject: str, *rest: str) -> str:
    return build_path("galleries", gallery, "subjects", subject, *rest)


def _search(path: str, walk: Walk, options: Mapping[str, object], **query: object) -> Call[Any]:
    form = {name: value for name, value in options.items() if name in WalkOptions.__optional_keys__}
    query |= {name: value for name, value in options.items() if name not in form}
    return Call("POST", path, query, form=form, files=build_multipart_files(walk))


class Routes:
    @endpoint
    @staticmethod
    def identify(
        walk: Walk, *, top_k: int | None = None, **options: Unpack[SearchOptions]
    ) -> Call[replies.SearchReply]:
        """Who in the gallery is this, if anyone? Act on `decision`: a stranger has candidates too."""
        return _search("/identify", walk, options, top_k=top_k)

    @endpoint
    @staticmethod
    def verify(subject: str, walk: Walk, **options: Unpack[SearchOptions]) -> Call[replies.SearchReply]:
        return _search("/verify", walk, options, subject=subject)

    @endpoint
    @staticmethod
    def tracks(
        walk: Walk, *, top_k: int | None = None, outlines: bool = False, **options: Unpack[SearchOptions]
    ) -> Call[replies.TracksReply]:
        """A search for each person in a video."""
        return _search("/tracks", walk, options, top_k=top_k, outlines=outlines)

    @endpoint
    @staticmethod
    def embed(walk: Walk, **options: Unpack[WalkOptions]) -> Call[replies.EmbedReply]:
        return _search("/embed", walk, options)

    @endpoint
    @staticmethod
    def inspect(
        walk: Walk, *, purpose: Literal["identify", "enrol"] = "identify", **options: Unpack[WalkOptions]
    ) -> Call[replies.InspectReply]:
        return _search("/inspect", walk, options, purpose=purpose)

    @endpoint
    @staticmethod
    def compare(
        a: Walk,
        b: Walk,
        *,
        a_options: WalkOptions | None = None,
        b_options: WalkOptions | None = None,
        pictures: bool = False,
        report: bool = False,
    ) -> Call[replies.CompareReply]:
        """Do these two clips show the same person?"""
        sides = {"a": a_options or {}, "b": b_options or {}}
        form = {f"{side}_{name}": value for side, options in sides.items() for name, value in options.items()}
        query = {"pictures": pictures, "report": report}
        return Call(
            "POST", "/compare", query, form=form, files=build_multipart_files(a, "a") + build_multipart_files(b, "b")
        )

    @endpoint
    @staticmethod
    def review_search(
        search_id: str,
        verdict: Literal["confirmed", "rejected"],
        *,
        subject: str | None = None,
        replaces: str | None = None,
        enrol: bool = False,
    ) -> Call[replies.ReviewReply]:
        """To overrule another key's review, give its id as `replaces`. `enrol` adds the kept walk to the subject."""
        body = {"verdict": verdict, "subject": subject, "enrol": enrol} | ({"replaces": replaces} if replaces else {})
        return Call("POST", build_path("searches", search_id, "reviews"), json=body, is_repeatable=True)

    @endpoint
    @staticmethod
    def withdraw_review(search_id: str, review_id: str) -> Call[None]:
        return Call("DELETE", build_path("searches", search_id, "reviews", review_id), is_repeatable=True)

    @endpoint
    @staticmethod
    def read_search(search_id: str) -> Call[replies.SearchItem]:
        return Call("GET", build_path("searches", search_id))

    @listing
    @staticmethod
    def list_pending_reviews(
        gallery: str = DEFAULT,
        *,
        subject: str | None = None,
        source: str | None = None,
        decision: Literal["match", "unknown"] | None = None,
    ) -> Call[replies.ProbeItem]:
        """The kept matches and near misses that await a verdict. A near miss may be a stranger."""
        query = {"gallery": gallery, "subject": subject, "source": source, "decision": decision}
        return Call("GET", "/reviews/pending", query)

    @endpoint
    @staticmethod
    def draw_probe(search_id: str) -> Call[replies.ProbePicture]:
        return Call("GET", build_path("searches", search_id, "picture"))

    @endpoint
    @staticmethod
    def enrol_confirmed(search_id: str, walk: Walk, **options: Unpack[WalkOptions]) -> Call[replies.AddedWalk]:
        """Enrol a confirmed search's walk that was not kept, by sending its upload again."""
        path = build_path("searches", search_id, "walk")
        return Call("POST", path, form=options, files=build_multipart_files(walk), is_repeatable=True)

    @endpoint
    @staticmethod
    def enrol(
        subject: str, walk: Walk, *, gallery: str = DEFAULT, pictures: bool = False, **options: Unpack[EnrolOptions]
    ) -> Call[replies.EnrolReply]:
        path = _subject(gallery, subject, "walks")
        return Call(
            "POST", path, {"pictures": pictures}, form=options, files=build_multipart_files(walk), is_repeatable=True
        )

    @listing
    @staticmethod
    def list_walks(subject: str, *, gallery: str = DEFAULT) -> Call[replies.WalkItem]:
        return Call("GET", _subject(gallery, subject, "walks"))

    @endpoint
    @staticmethod
    def read_masks(subject: str, walk_id: str, *, gallery: str = DEFAULT) -> Call[bytes]:
        """The content of a .npy file."""
        return Call("GET", _subject(gallery, subject, "walks", walk_id, "masks"), is_raw=True)

    @endpoint
    @staticmethod
    def draw_walk(subject: str, walk_id: str, *, gallery: str = DEFAULT) -> Call[replies.Picture]:
        return Call("GET", _subject(gallery, subject, "walks", walk_id, "picture"))

    @endpoint
    @staticmethod
    def erase_walk(subject: str, walk_id: str, *, gallery: str = DEFAULT) -> Call[None]:
        return Call("DELETE", _subject(gallery, subject, "walks", walk_id))

    @listing
    @staticmethod
    def list_subjects(gallery: str = DEFAULT) -> Call[replies.SubjectItem]:
        return Call("GET", build_path("galleries", gallery, "subjects"))

    @listing
    @staticmethod
    def find_subjects(text: str, *, gallery: str = DEFAULT) -> Call[replies.SubjectItem]:
        """Those whose name or id holds each of these words."""
        return Call("POST", build_path("galleries", gallery, "find"), json={"text": text}, is_repeatable=True)

    @endpoint
    @staticmethod
    def read_subject(subject: str, *, gallery: str = DEFAULT) -> Call[replies.SubjectItem]:
        return Call("GET", _subject(gallery, subject))

    @endpoint
    @staticmethod
    def rename_subject(subject: str, name: str | None, *, gallery: str = DEFAULT) -> Call[replies.SubjectItem]:
        return Call("PATCH", _subject(gallery, subject), json={"name": name}, is_repeatable=True)

    @endpoint
    @staticmethod
    def change_id(subject: str, new: str, *, gallery: str = DEFAULT) -> Call[replies.SubjectItem]:
        return Call("POST", _subject(gallery, subject, "id"), json={"subject": new})

    @endpoint
    @staticmethod
    def merge_subjects(subject: str, into: str, *, gallery: str = DEFAULT) -> Call[replies.SubjectItem]:
        return Call("POST", _subject(gallery, subject, "merge"), json={"into": into})

    @endpoint
    @staticmethod
    def export_subject(subject: str, *, gallery: str = DEFAULT) -> Call[bytes]:
        """All that is held on the person, as the content of a ZIP file."""
        return Call("GET", _subject(gallery, subject, "export"), is_raw=True)

    @endpoint
    @staticmethod
    def download_subject(subject: str, output_file: BinaryIO, *, gallery: str = DEFAULT) -> Call[None]:
        """Stream the result of `export_subject` into `output_file`."""
        return Call("GET", _subject(gallery, subject, "export"), output_file=output_file)

    @endpoint
    @staticmethod
    def erase_subject(subject: str, *, gallery: str = DEFAULT) -> Call[None]:
        return Call("DELETE", _subject(gallery, subject))

    @listing
    @staticmethod
    def list_galleries() -> Call[replies.GalleryItem]:
        return Call("GET", "/galleries")

    @endpoint
    @staticmethod
    def read_gallery(gallery: str = DEFAULT) -> Call[replies.GalleryItem]:
        return Call("GET", build_path("galleries", gallery))

    @endpoint
    @staticmethod
    def set_gallery(gallery: str = DEFAULT, **changes: Unpack[GalleryChanges]) -> Call[replies.GalleryItem]:
        """Change these settings, and keep the others."""
        return Call("PUT", build_path("galleries", gallery), json=changes)

    @endpoint
    @staticmethod
    def erase_gallery(gallery: str) -> Call[None]:
        return Call("DELETE", build_path("galleries", gallery))

    @listing
    @staticmethod
    def scan_gallery(gallery: str = DEFAULT) -> Call[replies.FlaggedWalk]:
        return Call("GET", build_path("galleries", gallery, "scan"))

    @listing
    @staticmethod
    def list_sources(gallery: str = DEFAULT) -> Call[replies.SourceItem]:
        return Call("GET", build_path("galleries", gallery, "sources"))

    @endpoint
    @staticmethod
    def run_trial(gallery: str = DEFAULT, *, traffic: int | None = None) -> Call[replies.TrialResults]:
        """Measure the gallery on its own enrolments. `traffic` is the people who pass one camera in a day."""
        return Call("POST", build_path("galleries", gallery, "trial"), {"traffic": traffic})

    @endpoint
    @staticmethod
    def find_erased(walk_ids: Sequence[str], *, gallery: str = DEFAULT) -> Call[replies.ErasedWalks]:
        return Call("GET", build_path("galleries", gallery, "erased"), {"walk_id": list(walk_ids)})

    @endpoint
    @staticmethod
    def create_job(
        recording: Recording, *, idempotency_key: str | None = None, **options: Unpack[JobOptions]
    ) -> Call[replies.JobItem]:
        """Start a search of a long recording. A path or an open binary file is sent as a stream.

        A repeat with the same `idempotency_key` returns the first job. By default, only this call's retries share one.
        """
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        return Call("POST", "/jobs", options, headers=headers, recording=recording, is_repeatable=True)

    @listing
    @staticmethod
    def list_jobs(**filters: Unpack[JobFilter]) -> Call[replies.JobItem]:
        return Call("GET", "/jobs", filters)

    @endpoint
    @staticmethod
    def read_job(job_id: str) -> Call[replies.JobItem]:
        return Call("GET", build_path("jobs", job_id))

    @endpoint
    @staticmethod
    def cancel_job(job_id: str) -> Call[None]:
        return Call("DELETE", build_path("jobs", job_id), is_repeatable=True)

    @listing
    @staticmethod
    def list_sightings(**filters: Unpack[SightingFilter]) -> Call[replies.SightingItem]:
        return Call("GET", "/sightings", filters)

    @endpoint
    @staticmethod
    def export_sightings(**filters: Unpack[SightingFilter]) -> Call[bytes]:
        """The same rows as CSV, in UTF-8."""
        return Call("GET", "/sightings.csv", filters, is_raw=True)

    @endpoint
    @staticmethod
    def read_last_seen(subject: str, *, gallery: str = DEFAULT) -> Call[replies.LastSeen]:
        return Call("GET", build_path("galleries", gallery, "subjects", subject, "last-seen"))

    @endpoint
    @staticmethod
    def set_camera(
        camera: str,
        url: str,
        *,
        gallery: str = DEFAULT,
        region: Sequence[int] | None = None,
        line: Sequence[int] | None = None,
        budget: float | None = None,
        **video_options: Unpack[VideoOptions],
    ) -> Call[replies.CameraItem]:
        options = {name: value for name, value in {"budget": budget, **video_options}.items() if value is not None}
        settings = {"url": url, "gallery": gallery, "region": region, "line": line, **options}
        return Call("PUT", build_path("cameras", camera), json=settings)

    @endpoint
    @staticmethod
    def update_camera(camera: str, **changes: Unpack[CameraChanges]) -> Call[replies.CameraItem]:
        """Change these settings, and keep the others."""
        return Call("PATCH", build_path("cameras", camera), json=changes, is_repeatable=True)

    @listing
    @staticmethod
    def list_cameras() -> Call[replies.CameraItem]:
        return Call("GET", "/cameras")

    @endpoint
    @staticmethod
    def read_camera(camera: str) -> Call[replies.CameraItem]:
        return Call("GET", build_path("cameras", camera))

    @endpoint
    @staticmethod
    def read_camera_picture(camera: str) -> Call[bytes]:
        """The camera's present picture, as a JPEG."""
        return Call("GET", build_path("cameras", camera, "picture"), is_raw=True)

    @endpoint
    @staticmethod
    def remove_camera(camera: str) -> Call[None]:
        return Call("DELETE", build_path("cameras", camera))

    @endpoint
    @staticmethod
    def create_webhook(url: str, *, galleries: Sequence[str] | None = None) -> Call[replies.CreatedWebhook]:
        return Call("POST", "/webhooks", json={"url": url, "galleries": galleries})

    @listing
    @staticmethod
    def list_webhooks() -> Call[replies.WebhookItem]:
        return Call("GET", "/webhooks")

    @endpoint
    @staticmethod
    def remove_webhook(webhook_id: str) -> Call[None]:
        return Call("DELETE", build_path("webhooks", webhook_id))

    @listing
    @staticmethod
    def read_audit(**filters: Unpack[AuditFilter]) -> Call[replies.AuditItem]:
        return Call("GET", "/audit", filters)

    @endpoint
    @staticmethod
    def export_audit(**filters: Unpack[AuditFilter]) -> Call[bytes]:
        """The same rows as CSV, in UTF-8."""
        return Call("GET", "/audit.csv", filters, is_raw=True)

    @endpoint
    @staticmethod
    def download_audit(output_file: BinaryIO, **filters: Unpack[AuditFilter]) -> Call[None]:
        """Stream the result of `export_audit` into `output_file`."""
        return Call("GET", "/audit.csv", filters, output_file=output_file)

    @endpoint
    @staticmethod
    def create_key(
        name: str, role: str = "identify", galleries: Sequence[str] | None = None
    ) -> Call[replies.CreatedKey]:
        return Call("POST", "/keys", json={"name": name, "role": role, "galleries": galleries})

    @listing
    @staticmethod
    def list_keys() -> Call[replies.KeyItem]:
        return Call("GET", "/keys")

    @endpoint
    @staticmethod
    def revoke_key(name: str) -> Call[None]:
        return Call("DELETE", build_path("keys", name), is_repeatable=True)

    @endpoint
    @staticmethod
    def describe_key() -> Call[replies.Session]:
        return Call("GET", "/session")

    @endpoint
    @staticmethod
    def describe_model() -> Call[dict[str, Any]]:
        return Call("GET", "/model")

    @endpoint
    @staticmethod
    def health() -> Call[replies.Status]:
        return Call("GET", "/healthz")

    @endpoint
    @staticmethod
    def readiness() -> Call[replies.Status]:
        return Call("GET", "/readyz")

    @endpoint
    @staticmethod
    def read_metrics() -> Call[bytes]:
        return Call("GET", "/metrics", is_raw=True)
