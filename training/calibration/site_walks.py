"""Reads and embeds a trial's directory of `person/camera/clip`, as the service would take each clip."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.scoring.agreement import PassScore, find_majority
from gaitdef.gallery.scoring.calibration import MIN_QUALITY, Calibration, compute_quality
from gaitdef.gallery.scoring.trial import MAX_CAMERAS, UNTAGGED, RefusedPass, TrialWalk
from gaitdef.gallery.storage.vectors import round_embedding
from gaitdef.model.decode.files import Parts
from gaitdef.model.decode.names import is_image_name
from gaitdef.model.embedder import Embedder
from gaitdef.model.silhouette.walk import Walk
from gaitdef.training.calibration.calibrate import MAX_WALKS, embed_samples
from gaitdef.training.data.clips import ClipPass, ClipReader
from gaitdef.training.data.corpus import DataError, Label
from gaitdef.training.data.datasets import ClipPath, find_pickled_frames, read_clips
from gaitdef.uploads import is_ignored_path

_LAYOUT_ADVICE = "Lay the directory out as person/camera/clip."


class SiteWalks(NamedTuple):
    walks: list[TrialWalk]
    refusals: list[RefusedPass]
    skipped: list[str]  # a line for each clip that is unreadable or a duplicate


def list_cameras(sources: Mapping[str, Path]) -> list[str]:
    """The cameras in the people's directories, without reading a clip. Raises DataError if a limit is exceeded."""
    clips = [
        path
        for source in sources.values()
        for path in source.glob("*/*")
        if not (is_image_name(path.name) or is_ignored_path(str(path.relative_to(source))))
    ]
    if len(clips) > MAX_WALKS:
        raise DataError(f"There are {len(clips):,} clips, and a trial takes {MAX_WALKS:,}. Choose some with --people.")
    return _check_cameras(sorted({path.parent.name for path in clips}))


def read_site(
    sources: dict[str, Path], readers: Mapping[str | None, ClipReader], embedder: Embedder, calibration: Calibration
) -> SiteWalks:
    """`readers` is keyed by camera, and has a default under None."""
    site, passes = SiteWalks([], [], []), list[tuple[Label, ClipPass]]()
    first_paths: dict[bytes, str] = {}  # by the digest of a pass's masks
    for person, path, clip_passes in read_clips(sources, partial(_decode_passes, readers), site.skipped):
        label, full_path = Label(person, "/".join(path), _get_camera(path)), "/".join((person, *path))
        digests = [hashlib.sha256(item.walk).digest() for item in clip_passes if item.walk]
        if original := next((first_paths[digest] for digest in digests if digest in first_paths), None):
            site.skipped.append(f"{full_path}: It is a copy of {original}.")
            continue
        first_paths |= dict.fromkeys(digests, full_path)
        for clip_pass in clip_passes:
            if clip_pass.walk:
                passes.append((label, clip_pass))
            elif clip_pass.refusal:
                site.refusals.append(RefusedPass(person, label.view, label.condition, *clip_pass.refusal))
    labels = [label for label, _ in passes]
    _check_cameras(sorted({label.view for label in labels}))
    if (person_count := len({label.person for label in labels})) < 2:
        causes = [f"{item.person}/{item.clip}: {item.detail}" for item in site.refusals] + site.skipped
        raise DataError(
            f"A trial needs usable walks of two people or more, and has them for {person_count}. "
            f"{causes[0] if causes else _LAYOUT_ADVICE}"
        )
    samples = list(embed_samples(embedder, labels, lambda index: Walk.from_bytes(passes[index][1].walk or b"").clip()))
    references = [
        Reference(round_embedding(item.embedding), item.magnitude, item.impostor_scale or 0) for item in samples
    ]
    for label, group in groupby(range(len(labels)), key=labels.__getitem__):
        clip = [(passes[index][1], references[index]) for index in group]
        enrolled = _select_enrolled(clip, calibration)
        for index, (_, reference) in enumerate(clip):
            site.walks.append(TrialWalk(label.person, label.view, label.condition, reference, index in enrolled))
    return site


def _get_camera(path: ClipPath) -> str:
    return path[0] if len(path) > 1 else UNTAGGED


def _decode_passes(readers: Mapping[str | None, ClipReader], path: ClipPath, parts: Parts) -> list[ClipPass]:
    if (frames := find_pickled_frames(parts)) is not None:  # the service reads arrays, and no pickles
        parts = []
        for index, frame in enumerate(frames):
            np.save(file := BytesIO(), frame)
            parts.append((f"{index}.npy", file.getvalue()))
    return readers.get(_get_camera(path), readers[None]).read_clip(parts)


def _check_cameras(cameras: list[str]) -> list[str]:
    if len(cameras) > MAX_CAMERAS:
        raise DataError(f"There are {len(cameras)} cameras, and a trial takes {MAX_CAMERAS}. {_LAYOUT_ADVICE}")
    spellings = defaultdict(list)
    for camera in cameras:
        spellings[unicodedata.normalize("NFKC", camera).casefold().strip()].append(camera)
    if names := next((names for names in spellings.values() if len(names) > 1), None):
        raise DataError(
            f"{names[0]!r} and {names[1]!r} may be one camera. Use one spelling in every person's directory."
        )
    return cameras


def _select_enrolled(clip: Sequence[tuple[ClipPass, Reference]], calibration: Calibration) -> list[int]:
    """The indices of the passes of `clip` that the service would store if it were enrolled."""
    scores = {
        index: PassScore(*reference, item.start, item.end, tracklet=item.track_index, same_clothes=item.same_clothes)
        for index, (item, reference) in enumerate(clip)
        if item.can_enrol and round(compute_quality(reference.magnitude, calibration), 2) >= MIN_QUALITY
    }
    return [list(scores)[position] for position in find_majority(list(scores.values()), calibration)]
