"""The in-memory index of one gallery.

A search shortlists walks by their sketches, ranks them by the exact distance, and returns each person's nearest walk.
"""

import math
import random
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from gaitdef.gallery.embedding import Embedding, compute_distances
from gaitdef.gallery.index.shortlist import SAMPLE_SIZE, Shortlist, Slots
from gaitdef.gallery.index.sketch import SKETCH_DTYPE, Floats, Sketches, compute_sketches

MIN_RANKED = 20  # a search ranks at least this many people, however few the caller asks for
MAX_EXHAUSTIVE_WALKS = 512  # walks; up to this size, an exhaustive search is as fast as a shortlist
# A gallery whose embeddings exceed this size keeps only sketches in memory, and fetches the embeddings of shortlisted
# walks from the database.
HELD_BYTES = 256 << 20
_MIN_CANDIDATES = 128  # this many walks from the top of the shortlist get an exact distance, whoever they belong to
_MIN_FETCHED_CANDIDATES = 28  # the same for a large gallery, where each walk may cost a disk read
_MAX_WALKS_PER_PERSON = 4  # further down the shortlist, skip the walks of anyone who already has this many
_BATCH_SIZE = 4096  # slots processed each time the lock is taken, so that a search never waits long

# Returns embeddings by walk id, and omits walks that have been erased.
Fetch = Callable[[Sequence[str]], Mapping[str, Embedding]]
# Returns the probe's distance to each walk, given their ids and their (N, strips, dim) embeddings.
Metric = Callable[[Sequence[str], Floats], Floats]


class SlotMap:
    """Not thread-safe. Holds only strings, numbers and tuples, so a million walks add no garbage collection work."""

    def __init__(self) -> None:
        self.slots: dict[str, int] = {}  # by walk id
        self.people: dict[str, tuple[int, ...]] = {}  # each person's slots, by subject id
        self.walk_ids: list[str] = []  # by slot; a free slot has an empty string
        self.subject_ids: list[str] = []
        self._free_slots: list[int] = []

    def add(self, subject_id: str, walk_id: str) -> int:
        if self._free_slots:
            slot = self._free_slots.pop()
        else:
            slot = len(self.walk_ids)
            self.walk_ids.append("")
            self.subject_ids.append("")
        subject_slots = self.people.get(subject_id, ())
        # Reuse the person's existing id string, so that memory holds only one copy of it.
        self.subject_ids[slot] = self.subject_ids[subject_slots[0]] if subject_slots else subject_id
        self.walk_ids[slot], self.slots[walk_id] = walk_id, slot
        self.people[subject_id] = (*subject_slots, slot)
        return slot

    def remove(self, walk_id: str) -> int:
        slot = self.slots.pop(walk_id)
        subject_id = self.subject_ids[slot]
        if remaining_slots := tuple(subject_slot for subject_slot in self.people[subject_id] if subject_slot != slot):
            self.people[subject_id] = remaining_slots
        else:
            del self.people[subject_id]
        self.walk_ids[slot] = self.subject_ids[slot] = ""
        self._free_slots.append(slot)
        return slot


@dataclass(frozen=True)
class Neighbour:
    """A person's nearest walk."""

    subject_id: str
    walk_id: str
    distance: float


@dataclass(frozen=True)
class NeighbourSearch:
    neighbours: list[Neighbour]  # nearest first
    people: int  # how many were searched
    walks: int
    claimed: Neighbour | None = None  # the person being verified, whether or not among the neighbours


class Index:
    """A thread-safe gallery index. Without `fetch`, it keeps every embedding in memory, whatever the gallery's size."""

    def __init__(self, shape: tuple[int, int], fetch: Fetch | None = None) -> None:
        self._shape, self._fetch = tuple(shape), fetch
        self._lock, self._tuning_lock = threading.Lock(), threading.Lock()
        self._slot_map = SlotMap()
        self._sketches: Sketches = np.zeros(0, SKETCH_DTYPE)
        self._rows: Floats | None = np.zeros((0, *shape), np.float32)
        self._shortlist: Shortlist | None = None
        self._changed_slots: set[int] | None = None  # slots written while a new shortlist is being built
        self._size_at_fit = self._added_count = 0

    def __len__(self) -> int:
        return len(self._slot_map.slots)

    @property
    def is_large(self) -> bool:
        """Whether the index keeps only sketches in memory, and fetches embeddings when it needs them."""
        return self._rows is None

    def add(self, walks: Sequence[tuple[str, str, Embedding]]) -> None:
        """Add (subject id, walk id, embedding) tuples. The walk ids must not be in the index already."""
        for start in range(0, len(walks), _BATCH_SIZE):
            batch = walks[start : start + _BATCH_SIZE]
            rows = np.array([walk[2] for walk in batch], np.float32)
            self.add_sketches([walk[:2] for walk in batch], compute_sketches(rows), rows)

    def add_sketches(self, owners: Sequence[tuple[str, str]], sketches: Sketches, rows: Floats | None = None) -> None:
        """Add walks by their sketches.

        `owners` holds (subject id, walk id) pairs. `rows` holds their embeddings, and may be omitted only if the index
        has a `fetch` function.
        """
        with self._lock:
            slots = _to_slot_array(self._slot_map.add(*owner) for owner in owners)
            if self._fetch and (rows is None or len(self) * math.prod(self._shape) * 4 > HELD_BYTES):
                self._rows = None
            self._write_slots(slots, sketches, rows)
            self._added_count += len(slots)

    def remove(self, walk_ids: Iterable[str]) -> None:
        with self._lock:
            slots = _to_slot_array(
                self._slot_map.remove(walk_id) for walk_id in walk_ids if walk_id in self._slot_map.slots
            )
            empty_sketches = np.zeros(len(slots), SKETCH_DTYPE)
            empty_sketches["energy"] = np.inf
            self._write_slots(slots, empty_sketches, np.zeros(self._shape, np.float32))

    def list_walks(self) -> list[tuple[str, str]]:
        """The subject id and walk id of every walk."""
        with self._lock:
            subject_ids, walk_ids = self._slot_map.subject_ids.copy(), self._slot_map.walk_ids.copy()
        return [owner for owner in zip(subject_ids, walk_ids, strict=True) if owner[1]]

    def get_embedding(self, walk_id: str) -> Embedding | None:
        return self._get_embeddings([walk_id]).get(walk_id)

    def get_sketches(self, walk_ids: Sequence[str]) -> Sketches:
        with self._lock:
            return self._sketches.take(_to_slot_array(self._slot_map.slots[walk_id] for walk_id in walk_ids))

    def search(
        self,
        probe: Embedding,
        people: int = MIN_RANKED,
        *,
        claim: str | None = None,
        exclude: str | None = None,
        metric: Metric | None = None,
    ) -> NeighbourSearch:
        """Find the people nearest to the probe.

        The subject `exclude` is left out. The subject `claim` gets an exact distance even if they miss the shortlist.
        `metric` replaces the exact distance. The shortlist does not use it.
        """
        if probe.shape != self._shape or not np.isfinite(probe).all():
            raise ValueError("a probe must be finite, and of the gallery's shape")
        faiss.omp_set_num_threads(1)  # affects only this thread, and leaves the other cores to the network
        if self.is_large and self._shortlist is None:  # just loaded, and too large for an exhaustive search
            self.refit_shortlist()
        probe, people, slot_map = np.ascontiguousarray(probe, np.float32), max(people, MIN_RANKED), self._slot_map
        with self._lock:
            excluded = slot_map.people.get(exclude or "", ())
            searched_counts = len(slot_map.people) - bool(excluded), len(self) - len(excluded)
            # Shortlist more people than were asked for, because the shortlist's order is only approximate.
            subject_count = people + (people // 4 if self.is_large else people)
            candidate_slots = self._select_candidates(probe, min(subject_count, searched_counts[0]), exclude)
            slots = list({*candidate_slots, *slot_map.people.get(claim or "", ())}.difference(excluded))
            owners = [(slot_map.subject_ids[slot], slot_map.walk_ids[slot]) for slot in slots]
            rows = None if metric else self._rows
            walk_distances = None if rows is None else compute_distances(probe, rows, _to_slot_array(slots))
        if walk_distances is None:
            embeddings = self._get_embeddings([walk_id for _, walk_id in owners])
            owners = [owner for owner in owners if owner[1] in embeddings]
            walk_ids = [walk_id for _, walk_id in owners]
            rows = np.array([embeddings[walk_id] for walk_id in walk_ids], np.float32)
            walk_distances = metric(walk_ids, rows) if metric else compute_distances(probe, rows)
        nearest_by_subject: dict[str, Neighbour] = {}
        for index in np.argsort(walk_distances).tolist():
            subject_id, walk_id = owners[index]
            if subject_id not in nearest_by_subject and (len(nearest_by_subject) < people or subject_id == claim):
                nearest_by_subject[subject_id] = Neighbour(subject_id, walk_id, float(walk_distances[index]))
        return NeighbourSearch(
            list(nearest_by_subject.values())[:people], *searched_counts, claimed=nearest_by_subject.get(claim or "")
        )

    def refit_shortlist(self) -> None:
        """Refit the shortlist once as many walks have been added as the gallery held at the last fit.

        Searches continue on the old shortlist until the new one is ready.
        """
        with self._tuning_lock:
            with self._lock:
                if len(self) <= MAX_EXHAUSTIVE_WALKS or self._added_count < self._size_at_fit:
                    return
                size, walk_ids = len(self), self._slot_map.walk_ids
                sampled_slots = random.Random(0).sample(
                    range(len(walk_ids)), min(SAMPLE_SIZE, size) * len(walk_ids) // size
                )
            sample = self._get_embeddings(
                [walk_ids[slot] for slot in sampled_slots]
            )  # this omits any free slots that were drawn
            if len(sample) <= MAX_EXHAUSTIVE_WALKS // 2:
                return  # most of the sampled walks have just been erased
            faiss.omp_set_num_threads(1)
            shortlist = Shortlist(np.array(list(sample.values()), np.float32))
            changed_slots: set[int] = set()
            self._changed_slots = changed_slots
            while True:
                with self._lock:
                    batch = self._sketches[len(shortlist) : min(len(shortlist) + _BATCH_SIZE, len(walk_ids))].copy()
                    if not len(batch):
                        shortlist.replace(
                            _to_slot_array(changed_slots), self._sketches.take(_to_slot_array(changed_slots))
                        )
                        self._shortlist, self._changed_slots, self._size_at_fit, self._added_count = (
                            shortlist,
                            None,
                            size,
                            0,
                        )
                        return
                shortlist.extend(batch)

    def _get_embeddings(self, walk_ids: Sequence[str]) -> Mapping[str, Embedding]:
        with self._lock:
            slots = {walk_id: self._slot_map.slots[walk_id] for walk_id in walk_ids if walk_id in self._slot_map.slots}
            if self._rows is not None:
                return dict(zip(slots, self._rows[_to_slot_array(slots.values())], strict=True))
        assert self._fetch
        return self._fetch(list(slots))

    def _write_slots(self, slots: Slots, sketches: Sketches, rows: Floats | None) -> None:
        size = len(self._slot_map.walk_ids)
        _grow_array(self._sketches, size)
        self._sketches[slots] = sketches
        if self._rows is not None:
            _grow_array(self._rows, size)
            self._rows[slots] = rows
        if self._changed_slots is not None:
            self._changed_slots.update(slots.tolist())
        if self._shortlist is not None:
            faiss.omp_set_num_threads(1)
            reused = slots < len(self._shortlist)
            self._shortlist.replace(slots[reused], sketches[reused])
            self._shortlist.extend(sketches[~reused])

    def _select_candidates(self, probe: Embedding, subject_count: int, exclude: str | None) -> Iterable[int]:
        if self._shortlist is None or len(self) <= MAX_EXHAUSTIVE_WALKS:
            return self._slot_map.slots.values()
        min_candidates = _MIN_FETCHED_CANDIDATES if self.is_large else _MIN_CANDIDATES
        depth = max(2 * math.isqrt(len(self)), 8 * subject_count)
        while True:
            candidate_slots: list[int] = []
            walk_counts: dict[str, int] = {}
            for slot in self._shortlist.find_nearest(probe, self._sketches, depth).tolist():
                subject_id = self._slot_map.subject_ids[slot]
                if not subject_id or subject_id == exclude:
                    continue
                walk_counts[subject_id] = walk_counts.get(subject_id, 0) + 1
                if walk_counts[subject_id] <= _MAX_WALKS_PER_PERSON or len(candidate_slots) < min_candidates:
                    candidate_slots.append(slot)
                if len(walk_counts) >= subject_count and len(candidate_slots) >= min_candidates:
                    return candidate_slots
            if depth >= len(self._shortlist):
                return candidate_slots
            depth *= 4  # a few people with many walks filled the shortlist, so search deeper


def _to_slot_array(slots: Iterable[int]) -> Slots:
    return np.fromiter(slots, np.int64)


def _grow_array(array: NDArray[Any], size: int) -> None:
    """Grow the array in place to at least `size` rows. This remaps pages, whereas a copy would stall searches.

    Resizing invalidates views of the array, so no view may be kept after the index's lock is released.
    """
    if size > len(array):
        array.resize((size + min(size, 256), *array.shape[1:]), refcheck=False)
