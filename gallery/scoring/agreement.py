"""Decides which of a video's passes show the same person. docs/video.md explains the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

from gaitdef.gallery.embedding import Embedding, compute_distances
from gaitdef.gallery.scoring.calibration import Calibration, compute_quality, is_degraded
from gaitdef.gallery.scoring.score import Scorer

# Thresholds on the false match probability of one pass against another. Between them, either answer is possible.
_MAX_SAME_PROBABILITY = 0.05  # at or below it, the passes show one person
_MAX_SAME_CLOTHES_PROBABILITY = 0.25  # the same for matching clothes: one person's two sides often differ by more
_MIN_DIFFERENT_PROBABILITY = 0.5  # above it, the passes show two people


@dataclass(frozen=True)
class PassScore:
    """One pass, with the result of its own gallery search."""

    embedding: Embedding
    magnitude: float
    impostor_scale: float | None = None  # None for a probe of a model that needs perturbed copies
    start: float = 0
    end: float = 0
    nearest_subject: str | None = None
    false_match_probability: float | None = None  # of `nearest_subject`
    is_named: bool = False
    tracklet: int | None = None  # the tracker followed one person through all the passes that have this number
    same_clothes: frozenset[int] = frozenset()  # the tracklets whose people wear the same colours


def compute_impostor_probability(first: PassScore, second: PassScore, calibration: Calibration | None) -> float:
    """The false match probability of searching for `first` in a gallery of `second`. It is 1 with no calibration."""
    if calibration is None:
        return 1.0
    impostor_scale = min(  # a missing scale is estimated from the pass's quality
        score.impostor_scale or calibration.yardstick * compute_quality(score.magnitude, calibration)
        for score in (first, second)
    )
    distance = float(compute_distances(first.embedding, second.embedding[None])[0])
    return Scorer(calibration).compute_probability(distance, impostor_scale)


def group_by_person(passes: Sequence[PassScore], calibration: Calibration | None) -> list[list[int]]:
    """Group the indices of passes that share a subject or a tracklet, or are too close to be different people."""

    def can_merge(first_group: list[int], second_group: list[int]) -> bool:
        return not any(_are_different_people(passes[i], passes[j]) for i in first_group for j in second_group)

    links = []
    for (i, first), (j, second) in combinations(enumerate(passes), 2):
        is_linked = _have_same_subject(first, second) or _have_same_tracklet(first, second)
        probability = 0 if is_linked else compute_impostor_probability(first, second, calibration)
        has_same_clothes = second.tracklet in first.same_clothes
        if probability <= (_MAX_SAME_CLOTHES_PROBABILITY if has_same_clothes else _MAX_SAME_PROBABILITY):
            links.append((probability, i, j))
    return _merge_groups(len(passes), [(i, j) for _, i, j in sorted(links)], can_merge)


def find_majority(passes: Sequence[PassScore], calibration: Calibration | None) -> list[int]:
    """The indices of the passes to enrol: those of the person who has over half of `passes`, or none."""
    if calibration is None:
        return list(range(len(passes)))
    largest = max(group_by_person(passes, calibration), key=len, default=[])
    return largest if 2 * len(largest) > len(passes) else []


def group_into_tracks(passes: Sequence[PassScore], calibration: Calibration | None) -> list[list[int]]:
    """Group passes by person, keeping matched and unmatched passes apart.

    An unmatched pass never inherits a match from a similar pass. That would give an impostor a second route to a false
    match, with no cohort to normalise the score.
    """
    tracks = []
    for is_named in (True, False):
        indices = [index for index, score in enumerate(passes) if score.is_named == is_named]
        groups = group_by_person([passes[index] for index in indices], calibration)
        tracks += [[indices[member] for member in group] for group in groups]
    return sorted(tracks)


def has_several_people(passes: Sequence[PassScore], calibration: Calibration | None) -> bool:
    """Whether the passes show more than one person.

    They do if two overlap in time or match different subjects. Otherwise the matched passes, or failing that the
    largest group, form the reference set. At least as many other passes must be clearly unlike it, not counting
    degraded ones.
    """
    if any(_are_different_people(*pair) for pair in combinations(passes, 2)):
        return True
    if calibration is None:
        return False
    references = [score for score in passes if score.is_named] or [
        passes[index] for index in max(group_by_person(passes, calibration), key=len)
    ]
    outlier_count = sum(
        not is_degraded(score.magnitude, calibration)
        and not any(_have_same_tracklet(score, reference) for reference in references)
        and all(
            compute_impostor_probability(score, reference, calibration) > _MIN_DIFFERENT_PROBABILITY
            for reference in references
        )
        for score in passes
    )
    return outlier_count >= len(references)


def _have_same_subject(first: PassScore, second: PassScore) -> bool:
    return first.is_named and second.is_named and first.nearest_subject == second.nearest_subject


def _have_same_tracklet(first: PassScore, second: PassScore) -> bool:
    return first.tracklet is not None and first.tracklet == second.tracklet


def _are_different_people(first: PassScore, second: PassScore) -> bool:
    """Whether the passes overlap in time, or match different subjects."""
    is_overlapping = first.start < second.end and second.start < first.end
    return is_overlapping or (first.is_named and second.is_named and not _have_same_subject(first, second))


def _merge_groups(
    count: int, links: list[tuple[int, int]], can_merge: Callable[[list[int], list[int]], bool]
) -> list[list[int]]:
    groups = [[index] for index in range(count)]  # the group that each pass is in
    for i, j in links:
        if groups[i] is not groups[j] and can_merge(groups[i], groups[j]):
            merged = sorted(groups[i] + groups[j])
            for index in merged:
                groups[index] = merged
    return [group for index, group in enumerate(groups) if group[0] == index]
