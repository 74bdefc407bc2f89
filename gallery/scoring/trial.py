"""Measures a site: every labelled walk is searched for among the others, as enrolled and as a stranger."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np

from gaitdef.gallery.embedding import Floats, Reference, compute_distance_matrix
from gaitdef.gallery.scoring.adaptation import Adaptation, map_distances, map_impostor_scales
from gaitdef.gallery.scoring.calibration import Calibration, CameraPair, is_degraded
from gaitdef.gallery.scoring.score import combine_scales
from gaitdef.gallery.scoring.searches import LabelledSearch, run_searches
from gaitdef.gallery.scoring.trial_advice import MIN_PEOPLE, list_advice
from gaitdef.gallery.scoring.trial_results import (
    TrialBudget,
    TrialCamera,
    TrialCoverage,
    TrialFigures,
    TrialPair,
    TrialPerson,
    TrialResults,
    estimate_rate,
)

UNTAGGED = "(untagged)"  # the camera of a walk that has no source. It is not a valid source, so it is never adapted
BUDGETS = (0.1, 1.0, 10.0)  # false sightings a day
DEFAULT_TRAFFIC = 1000  # people who pass one camera in a day
MAX_CAMERAS = 24


class RefusedPass(NamedTuple):
    """A pass that the service would not search for."""

    person: str
    camera: str
    clip: str
    code: str
    detail: str


class TrialWalk(NamedTuple):
    person: str
    camera: str
    clip: str  # passes of one clip share their clothes and lighting, so they are more alike than later ones
    reference: Reference
    is_enrolled: bool


@dataclass(frozen=True)
class Comparisons:
    """What the service would compute for each probe (a row) and each enrolled walk (a column), over one list."""

    distances: Floats
    impostor_scales: Floats
    calibrations: Sequence[Calibration]  # by row. They differ only in cross-validation

    def copy(self) -> Comparisons:
        return Comparisons(self.distances.copy(), self.impostor_scales.copy(), self.calibrations)

    def adapt_block(self, rows: Sequence[int], columns: Sequence[int], centred: Floats, pair: CameraPair) -> None:
        """Replaces one block of a `pair` of cameras, given its `centred` distances. `rows` share a calibration."""
        if not rows:
            return
        block = np.ix_(rows, columns)
        self.distances[block] = map_distances(centred, pair, self.calibrations[rows[0]].tail)
        self.impostor_scales[block] = map_impostor_scales(self.impostor_scales[block], pair)


class Outcome(NamedTuple):
    """One pass's searches of one gallery. Each list has the person who was named, or None, for each target."""

    person: str
    camera: str
    as_enrolled: list[str | None] | None  # None if the person has no walk in the gallery
    as_stranger: list[str | None] | None  # None if no one else has, or if the pass was refused


def compare_walks(
    walks: Sequence[TrialWalk], calibration: Calibration, adaptation: Adaptation | None, *, has_probe_scales: bool
) -> Comparisons:
    """`has_probe_scales` is False for a model without condition directions, whose probes have no impostor scale."""
    embeddings = np.array([walk.reference.embedding for walk in walks])
    scales = np.array([walk.reference.impostor_scale for walk in walks], np.float32)
    pair_scales = [
        combine_scales(scales, walk.reference.impostor_scale if has_probe_scales else None) for walk in walks
    ]
    distances = compute_distance_matrix(embeddings, embeddings)
    comparisons = Comparisons(distances, np.array(pair_scales), [calibration] * len(walks))
    if adaptation is None:
        return comparisons
    sources = adaptation.verify_sources(embeddings, [walk.camera for walk in walks])
    for pair in adaptation.pairs:
        for cameras in permutations(pair.cameras):
            rows, columns = ([index for index, source in enumerate(sources) if source == name] for name in cameras)
            if not (rows and columns):
                continue
            centred = compute_distance_matrix(
                adaptation.centring.centre(embeddings[rows], [cameras[0]] * len(rows)),
                adaptation.centring.centre(embeddings[columns], [cameras[1]] * len(columns)),
            )
            comparisons.adapt_block(rows, columns, centred, pair)
    return comparisons


def group_by_camera(walks: Sequence[TrialWalk]) -> dict[str, list[int]]:
    """The indices of `walks` by camera, in order of name."""
    cameras = sorted({walk.camera for walk in walks})
    return {camera: [index for index, walk in enumerate(walks) if walk.camera == camera] for camera in cameras}


class SiteTrial:
    def __init__(self, walks: Sequence[TrialWalk], refusals: Sequence[RefusedPass], comparisons: Comparisons) -> None:
        self.walks, self.refusals, self._comparisons = walks, refusals, comparisons
        self._passes: list[TrialWalk | RefusedPass] = [*walks, *refusals]
        self.cameras = sorted({item.camera for item in self._passes})
        clips = {(walk.person, walk.camera, walk.clip) for walk in walks if walk.is_enrolled}
        self._clip_counts = Counter((person, camera) for person, camera, _ in clips)
        # A probe's gallery omits its own clip. If its person has no other from that camera, it omits only the probe.
        groups = [
            repr(walk[:3] if self._clip_counts[walk[:2]] - (walk[:3] in clips) else index)
            for index, walk in enumerate(walks)
        ]
        self._groups = np.unique_inverse(groups).inverse_indices

    def list_searches(self, enrolling: Sequence[str], searching: str, *, strangers: bool) -> list[LabelledSearch]:
        """A search for each walk from the camera `searching`, among those enrolled from the cameras `enrolling`."""
        rows = [index for index, walk in enumerate(self.walks) if walk.camera == searching]
        columns = self._select_gallery(enrolling)
        block = np.ix_(rows, columns)
        is_omitted = self._groups[rows, None] == self._groups[columns]
        searches = run_searches(
            np.where(is_omitted, np.float32(np.inf), self._comparisons.distances[block]),
            self._comparisons.impostor_scales[block],
            [(self.walks[row].person, self.walks[row].reference.magnitude) for row in rows],
            [self.walks[column].person for column in columns],
            strangers=strangers,
        )
        return list(searches)

    def list_outcomes(self, enrolling: Sequence[str], searching: str, targets: Sequence[float]) -> list[Outcome]:
        """The decisions on `list_searches` at each of `targets`, and a miss for each refused pass."""

        def list_names(search: LabelledSearch, calibration: Calibration) -> list[str | None]:
            names = {target: search.find_named_person(calibration, target) for target in set(targets)}
            return [names[target] for target in targets]

        calibrations = zip(self.walks, self._comparisons.calibrations, strict=True)
        outcomes = []
        for calibration, genuine, impostor in zip(
            [calibration for walk, calibration in calibrations if walk.camera == searching],
            self.list_searches(enrolling, searching, strangers=False),
            self.list_searches(enrolling, searching, strangers=True),
            strict=True,
        ):
            as_enrolled = list_names(genuine, calibration) if genuine.search.people > impostor.search.people else None
            as_stranger = list_names(impostor, calibration) if impostor.search.people else None
            outcomes.append(Outcome(genuine.person, searching, as_enrolled, as_stranger))
        enrolled_people = {self.walks[column].person for column in self._select_gallery(enrolling)}
        return outcomes + [
            Outcome(refusal.person, searching, [None] * len(targets), None)
            for refusal in self.refusals
            if refusal.camera == searching and refusal.person in enrolled_people
        ]

    def measure_site(self, target: float, traffic: float) -> TrialResults:
        """`target` is the gallery's false match target, and `traffic` the people who pass one camera in a day."""
        targets = [target, *(min(budget / traffic, target) for budget in BUDGETS)]

        def summarise(outcomes: Sequence[Outcome]) -> dict[str, object]:
            return dict(summarise_outcomes(outcomes, targets, traffic))

        pairs, cameras, all_outcomes = [], {}, list[Outcome]()
        for searching in self.cameras:
            others = [camera for camera in self.cameras if camera != searching]
            outcomes = self.list_outcomes(self.cameras, searching, targets)
            all_outcomes += outcomes
            from_others = summarise(self.list_outcomes(others, searching, targets)) if others else None
            description = self._describe_camera(searching) | {"from_other_cameras": from_others}
            cameras[searching] = TrialCamera.model_validate(summarise(outcomes) | description)
            for enrolling in self.cameras:
                figures = summarise(self.list_outcomes([enrolling], searching, targets) if others else outcomes)
                pairs.append(TrialPair.model_validate(figures | {"enrolling": enrolling, "searching": searching}))
        people = {}
        for person in sorted({item.person for item in self._passes}):
            outcomes = [outcome for outcome in all_outcomes if outcome.person == person]
            people[person] = TrialPerson.model_validate(summarise(outcomes) | self._describe_person(person, outcomes))
        results = TrialResults(
            model=self._comparisons.calibrations[0].model,
            false_match_target=target,
            traffic=traffic,
            has_enough_people=sum(person.named is not None for person in people.values()) >= MIN_PEOPLE,
            overall=summarise_outcomes(all_outcomes, targets, traffic),
            cameras=cameras,
            pairs=sorted(pairs, key=lambda pair: pair.enrolling),
            people=people,
            advice=[],
        )
        remedies = {(refusal.camera, refusal.code): refusal.detail for refusal in self.refusals}
        results.advice = list_advice(results, remedies, set(self._list_single_clip_cameras()))
        return results

    def _select_gallery(self, cameras: Sequence[str]) -> list[int]:
        return [index for index, walk in enumerate(self.walks) if walk.is_enrolled and walk.camera in cameras]

    def _list_single_clip_cameras(self) -> Iterator[str]:
        """The cameras at which someone's passes were searched for among other passes of the same clip."""
        walk_counts = Counter(walk[:3] for walk in self.walks)
        for walk in self.walks:
            if walk.is_enrolled and self._clip_counts[walk[:2]] == 1 and walk_counts[walk[:3]] > 1:
                yield walk.camera

    def _describe_camera(self, camera: str) -> dict[str, object]:
        walks = [walk for walk in self.walks if walk.camera == camera]
        refusals = [refusal for refusal in self.refusals if refusal.camera == camera]
        calibration = self._comparisons.calibrations[0]
        return {
            "people": len({item.person for item in self._passes if item.camera == camera}),
            "passes": len(walks) + len(refusals),
            "refused": dict(Counter(refusal.code for refusal in refusals).most_common()),
            "degraded": sum(is_degraded(walk.reference.magnitude, calibration) for walk in walks),
        }

    def _describe_person(self, person: str, outcomes: Sequence[Outcome]) -> dict[str, object]:
        walks = [walk for walk in self.walks if walk.person == person]
        passes = [item for item in self._passes if item.person == person]
        coverage = {}
        for camera in self.cameras:
            names = [outcome.as_enrolled[0] for outcome in outcomes if outcome.camera == camera and outcome.as_enrolled]
            coverage[camera] = TrialCoverage(
                passes=sum(item.camera == camera for item in passes),
                enrolled=sum(walk.camera == camera and walk.is_enrolled for walk in walks),
                searched=len(names),
                named=names.count(person),
            )
        given_names = {
            names[0] for outcome in outcomes for names in (outcome.as_enrolled, outcome.as_stranger) if names
        }
        return {"cameras": coverage, "confused_with": sorted(name for name in given_names if name and name != person)}


def summarise_outcomes(outcomes: Sequence[Outcome], targets: Sequence[float], traffic: float = 0) -> TrialFigures:
    """`targets` are those of `outcomes`: the gallery's own, and optionally one for each of `BUDGETS`."""
    genuine = [(outcome.person, outcome.as_enrolled) for outcome in outcomes if outcome.as_enrolled]
    impostors = [(outcome.person, outcome.as_stranger) for outcome in outcomes if outcome.as_stranger]
    named_rates, stranger_rates = [], []
    for index in range(len(targets)):
        is_correct = [names[index] == person for person, names in genuine]
        named_rates.append(estimate_rate(is_correct, [person for person, _ in genuine]))
        is_named = [names[index] is not None for _, names in impostors]
        stranger_rates.append(estimate_rate(is_named, [person for person, _ in impostors]))
    budgets = [
        TrialBudget(
            budget=budget,
            false_match_target=target,
            named=named,
            false_sightings_per_day=strangers.share * traffic if strangers else None,
            false_sightings_low=strangers.low * traffic if strangers else None,
            false_sightings_high=strangers.high * traffic if strangers else None,
        )
        for budget, target, named, strangers in zip(
            BUDGETS, targets[1:], named_rates[1:], stranger_rates[1:], strict=False
        )
    ]
    misnamed = sum(names[0] not in (person, None) for person, names in genuine)
    return TrialFigures(named=named_rates[0], misnamed=misnamed, strangers_named=stranger_rates[0], budgets=budgets)
