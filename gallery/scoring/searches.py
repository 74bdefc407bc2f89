"""Searches among labelled walks whose distances are precomputed, decided by the service's own rule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gaitdef.gallery.embedding import Floats
from gaitdef.gallery.index.nearest import Neighbour, NeighbourSearch
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import NEIGHBOURS_USED, Decision, decide_match


@dataclass(frozen=True)
class LabelledSearch:
    """The search for one probe whose person is known."""

    person: str
    magnitude: float  # the probe's
    search: NeighbourSearch  # a neighbour's `walk_id` is its column in the distance matrix
    impostor_scales: Mapping[str, float]  # by walk id

    def decide_match(self, calibration: Calibration, target: float) -> Decision:
        return decide_match(self.search, self.magnitude, self.impostor_scales, calibration, target)

    def find_named_person(self, calibration: Calibration, target: float) -> str | None:
        match = self.decide_match(calibration, target).match
        return match.subject_id if match else None


def run_searches(
    distances: Floats,
    impostor_scales: Floats,
    probes: Sequence[tuple[str, float]],
    walk_people: Sequence[str],
    *,
    strangers: bool,
) -> Iterator[LabelledSearch]:
    """Yields a search for each of `probes`, which are (person, magnitude) pairs.

    `distances` and `impostor_scales` have a row for each probe and a column for each enrolled walk. An infinite
    distance omits that walk from that probe's gallery. With `strangers`, all the walks of the probe's person are
    omitted, which makes it an impostor's search.
    """
    people, owners = np.unique(np.array(walk_people, np.str_), return_inverse=True)
    if strangers:
        is_own = np.array([person for person, _ in probes], np.str_)[:, None] == people[owners]
        distances = np.where(is_own, np.float32(np.inf), distances)
    nearest_columns = np.empty((len(probes), len(people)), np.intp)
    for index in range(len(people)):
        columns = np.flatnonzero(owners == index)
        nearest_columns[:, index] = columns[distances[:, columns].argmin(1)]
    nearest = np.take_along_axis(distances, nearest_columns, 1)
    ranked_columns = np.take_along_axis(nearest_columns, nearest.argsort(1, kind="stable")[:, :NEIGHBOURS_USED], 1)
    person_counts, walk_counts = (np.isfinite(matrix).sum(1).tolist() for matrix in (nearest, distances))
    for row, (person, magnitude) in enumerate(probes):
        ranked = ranked_columns[row, : person_counts[row]].tolist()
        neighbours = [Neighbour(walk_people[column], str(column), distances.item(row, column)) for column in ranked]
        scales = {str(column): impostor_scales.item(row, column) for column in ranked}
        search = NeighbourSearch(neighbours, person_counts[row], walk_counts[row])
        yield LabelledSearch(person, magnitude, search, scales)
