"""What to do after a trial: which camera to move, whom to enrol again, and from where."""

from collections.abc import Collection, Iterator, Mapping

from gaitdef.gallery.scoring.trial_results import TrialAdvice, TrialCamera, TrialResults, format_rate

MIN_PEOPLE = 10  # with fewer, the confidence interval of a share spans over half of its range
_MAX_FAULTY_SHARE = 0.2  # of a camera's passes that are refused or degraded
_POOR_SHARE, _GOOD_SHARE = 0.5, 0.8  # of passes named
_MAX_LISTED_PEOPLE = 20


def list_advice(
    results: TrialResults, remedies: Mapping[tuple[str, str], str], single_clip_cameras: Collection[str]
) -> list[TrialAdvice]:
    """The advice, most urgent first. `remedies` has the detail of a refusal for each camera and code."""
    advice = [*_check_sample_size(results), *_check_false_matches(results)]
    cameras_to_move = set()
    for name, camera in results.cameras.items():
        if cause := _find_camera_fault(name, camera, results, remedies):
            cameras_to_move.add(name)
            advice.append(TrialAdvice(code="move_camera", camera=name, detail=f"Move or adjust {name}. {cause}"))
    usable_cameras = [name for name in results.cameras if name not in cameras_to_move]
    advice += [*_check_enrolling_cameras(results, usable_cameras), *_check_people(results, usable_cameras)]
    strictest, named = results.overall.budgets[0], results.overall.named
    if strictest.named and named and strictest.named.share < _GOOD_SHARE * named.share:
        detail = (
            f"A budget of {strictest.budget:g} false sightings a day names {strictest.named.share:.0%} of passes, and "
            f"the gallery's own target names {named.share:.0%}. If someone reviews each sighting, raise the budget."
        )
        advice.append(TrialAdvice(code="budget_too_strict", detail=detail))
    if single_clip_cameras:
        detail = (
            f"At {', '.join(sorted(single_clip_cameras))}, some people have only one clip, so its passes were searched "
            "for among each other. That overstates the share named from the same camera. Add a clip from another day."
        )
        advice.append(TrialAdvice(code="single_clip", detail=detail))
    return advice


def _check_sample_size(results: TrialResults) -> Iterator[TrialAdvice]:
    if not results.has_enough_people:
        count = sum(person.named is not None for person in results.people.values())
        detail = (
            f"There are too few people to know: {count} with two or more passes, where a trial needs {MIN_PEOPLE} and "
            "25 is good. Rely on the intervals, not on the shares."
        )
        yield TrialAdvice(code="too_few_people", detail=detail)
        return
    for name, camera in results.cameras.items():
        if camera.people < MIN_PEOPLE:
            detail = f"{name} has too few people to know: {camera.people}, where a trial needs {MIN_PEOPLE}."
            yield TrialAdvice(code="too_few_people", camera=name, detail=detail)


def _check_false_matches(results: TrialResults) -> Iterator[TrialAdvice]:
    for name, camera in results.cameras.items():
        galleries = [camera, *(pair for pair in results.pairs if pair.searching == name)]
        rates = [figures.strangers_named for figures in galleries if figures.strangers_named]
        if (rate := max(rates, key=lambda rate: rate.share, default=None)) and rate.share > results.false_match_target:
            detail = (
                f"{name} named a stranger in {rate.count} of {rate.total} searches, which exceeds the target of "
                f"{100 * results.false_match_target:g}%. Check the labels, then lower the gallery's target."
            )
            yield TrialAdvice(code="strangers_named", camera=name, detail=detail)
    pairs = {tuple(sorted((name, other))) for name, person in results.people.items() for other in person.confused_with}
    for first, second in sorted(pairs)[:_MAX_LISTED_PEOPLE]:
        detail = (
            f"{first} and {second} were confused. Check that they are two people, and that their clips are labelled "
            "correctly. Enrol both, since a stranger is more easily taken for a look-alike."
        )
        yield TrialAdvice(code="people_confused", person=first, detail=detail)


def _find_camera_fault(
    name: str, camera: TrialCamera, results: TrialResults, remedies: Mapping[tuple[str, str], str]
) -> str | None:
    if (refused_count := sum(camera.refused.values())) > _MAX_FAULTY_SHARE * camera.passes:
        remedy = remedies[name, next(iter(camera.refused))]
        return f"{refused_count} of its {camera.passes} passes were refused, most often like this: {remedy}"
    if camera.degraded > _MAX_FAULTY_SHARE * camera.passes:
        return f"{camera.degraded} of its {camera.passes} passes have degraded masks. Check its light and background."
    if camera.named and camera.named.share < _POOR_SHARE and results.has_enough_people:
        own_pair = next(pair for pair in results.pairs if pair.enrolling == pair.searching == name)
        if own_pair.named:
            return (
                f"It names {format_rate(camera.named)} of passes, even with walks enrolled from it. It should be "
                "fixed, and see the whole person from the side for three seconds."
            )
    return None


def _check_enrolling_cameras(results: TrialResults, cameras: Collection[str]) -> Iterator[TrialAdvice]:
    for name in cameras:
        camera = results.cameras[name]
        if not (camera.from_other_cameras and (from_others := camera.from_other_cameras.named)):
            continue
        if from_others.share < _GOOD_SHARE:
            shares = {
                pair.enrolling: pair.named.share
                for pair in results.pairs
                if pair.searching == name != pair.enrolling and pair.named
            }
            best = max(shares, key=shares.__getitem__)
            detail = (
                f"Enrol everyone from {name} itself: walks from the other cameras name {format_rate(from_others)} of "
                f"its passes. If you cannot, the best single camera to enrol from is {best}, at {shares[best]:.0%}."
            )
            yield TrialAdvice(code="enrol_from_camera", camera=name, detail=detail)


def _check_people(results: TrialResults, cameras: Collection[str]) -> Iterator[TrialAdvice]:
    advice = []
    for name, person in results.people.items():
        causes = []
        for camera in cameras:
            coverage = person.cameras[camera]
            if not coverage.enrolled and not camera.startswith("("):
                causes.append(f"{camera} (no usable walk)")
            elif coverage.named < _POOR_SHARE * coverage.searched:
                causes.append(f"{camera} ({coverage.named} of {coverage.searched} passes named)")
        if causes:
            detail = f"Enrol {name} again from {', '.join(causes)}."
            advice.append(TrialAdvice(code="enrol_again", person=name, detail=detail))
    yield from advice[:_MAX_LISTED_PEOPLE]
    if unlisted_count := len(advice[_MAX_LISTED_PEOPLE:]):
        yield TrialAdvice(code="enrol_again", detail=f"{unlisted_count} more need enrolling: see the table of people.")
