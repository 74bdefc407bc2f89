"""Fit a calibration to the impostor distances of people whom the model was not trained on."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.progress import track
from scipy.optimize import minimize

from gaitdef.gallery.scoring.calibration import Calibration, Likelihood, Tail
from gaitdef.gallery.scoring.decision import get_cohort_distances
from gaitdef.gallery.scoring.score import COHORT_SIZE, Scorer, build_reference
from gaitdef.gallery.scoring.searches import LabelledSearch
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.reading import read_array_walk
from gaitdef.model.silhouette.walk import Clip
from gaitdef.training.calibration.trials import Sample, Trials
from gaitdef.training.data.corpus import Corpus, DataError, Label
from gaitdef.training.data.datasets import CorpusOptions, build_people_filter, console, read_corpus

Values = NDArray[np.floating[Any]]

MIN_PEOPLE = 4
MAX_WALKS = 5000
TARGETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
_TAIL_SHARE = 0.02  # the share of impostor pairs to which the power law is fitted, given enough people
_MIN_TAIL_PAIRS = 6  # the fewest pairs of people in the tail; with fewer, the fit would not generalise
_MIN_COHORT_PEOPLE = 12  # with fewer people, `search_rate` is not fitted and keeps its theoretical value
_SEARCH_SHARES = (0.02, 0.1)  # the false match rates at which `search_rate` is fitted
# The theoretical `search_rate`: under an exact power law, the gaps between ranked log distances are independent.
_IDEAL_SEARCH_RATE = math.prod(
    1 / (1 - (COHORT_SIZE + 1 - rank) / (COHORT_SIZE * rank)) for rank in range(2, COHORT_SIZE + 1)
)
# A fitted `search_rate` is at least this. It leaves a margin for mask faults that the calibration's walks do not have.
_MIN_SEARCH_RATE = 2.0
_BATCH_SIZE = 32

HELD_OUT_STRIDE = 5


def compute_cllr(same: Values, different: Values) -> float:
    """The cost of these log10 likelihood ratios, in bits: 0 is perfect, and always answering "no evidence" costs 1."""
    costs = (np.logaddexp(0, sign * math.log(10) * ratios).mean() for sign, ratios in ((-1, same), (1, different)))
    return float(sum(costs) / (2 * math.log(2)))


def fit_likelihood(same: Values, different: Values, people: int) -> Likelihood:
    """Logistic regression on the logs of distances in impostor scales, between walks of one person and of two.

    Walks of the same people are not independent evidence. So the ratio is bounded by the number of pairs of people for
    "one person", and by the number of people for "two": errors rarer than that could not have been seen.
    """
    logs = [np.log10(np.maximum(distances, 1e-6, dtype=np.float64)) for distances in (same, different)]
    pairs = math.comb(people, 2)

    def compute_cost(line: Values) -> float:
        genuine, impostor = (line[1] * (line[0] - values) for values in logs)
        # Mislabel one pair's share of the data, or data with no errors would give an infinite slope.
        return compute_cllr(genuine, impostor) + compute_cllr(-genuine, -impostor) / pairs

    start = (np.median(logs[0]) + np.median(logs[1])) / 2
    even, slope = minimize(compute_cost, [start, 10], method="Nelder-Mead", bounds=[(None, None), (1e-3, 1e3)]).x
    return Likelihood(even=10**even, slope=slope, lowest=-math.log10(people), highest=math.log10(pairs))


def calibrate_model(embedder: Embedder, corpus: Corpus) -> dict[str, Any]:
    """The JSON for `ModelInfo.calibration`."""
    clips = select_usable_walks(corpus)
    enrolled, labels = _select_enrolled_labels(list(clips)), list(clips)
    samples = list(embed_samples(embedder, labels, lambda index: clips[labels[index]], set(labels) - enrolled))
    probes = [sample for sample in samples if sample.label not in enrolled]
    walks = [sample for sample in samples if sample.label in enrolled]
    return fit_calibration(probes, walks, embedder.fingerprint).model_dump(mode="json")


def embed_samples(
    embedder: Embedder, labels: Sequence[Label], load_clip: Callable[[int], Clip], probes: Container[Label] = ()
) -> Iterator[Sample]:
    """Embeds the clip at each index of `labels`, with a progress bar. `probes` get no perturbed copies."""

    def prepare_inputs(index: int) -> list[Clip]:
        walk = embedder.prepare(load_clip(index))
        return [walk, *embedder.perturb_walk(walk)] if labels[index] not in probes else [walk]

    with ThreadPoolExecutor(4) as pool:
        inputs = zip(labels, pool.map(prepare_inputs, range(len(labels)), buffersize=_BATCH_SIZE), strict=True)
        for label, walks in track(inputs, "Embedding", len(labels), console=console):
            yield embed_sample(embedder, label, walks)


def embed_sample(embedder: Embedder, label: Label, walks: Sequence[Clip]) -> Sample:
    """Embed one labelled walk. `walks` holds that walk, followed by its perturbed copies if it is to be enrolled."""
    batch = embedder.measure(walks)
    if len(walks) == 1 and batch.residuals is None:
        return Sample(label, batch.embeddings[0], float(batch.magnitudes[0]))
    return Sample(label, *build_reference(*batch, len(walks[0])))


def select_usable_walks(corpus: Corpus) -> dict[Label, Clip]:
    """The walks that the service would accept, without duplicates, and with an equal quota for each person."""
    quota, walk_counts = max(2, MAX_WALKS // max(len(corpus.people), 1)), Counter[str]()
    kept: dict[str, tuple[Label, Clip]] = {}
    for index in np.random.default_rng(0).permutation(len(corpus.labels)).tolist():
        label = corpus.labels[index]
        if walk_counts[label.person] < quota and len(kept) < MAX_WALKS:
            try:
                walk = read_array_walk(corpus.walks[index])
            except WalkError:
                continue
            if (digest := walk.digest()) not in kept:
                kept[digest] = label, walk.clip()
                walk_counts[label.person] += 1
    if (person_count := sum(count > 1 for count in walk_counts.values())) < MIN_PEOPLE:
        raise DataError(
            f"Calibration needs two walks each of {MIN_PEOPLE} people, and has that for {person_count}: the service "
            f"would take {len(kept)} of the {len(corpus.labels)} walks. Give more people; 25 is good."
        )
    return dict(sorted(kept.values(), key=lambda walk: walk[0]))


def _select_enrolled_labels(labels: list[Label]) -> set[Label]:
    """Choose the walks to enrol: every second condition of each person, or half of their walks if they have only one.

    Splitting by condition keeps a probe from being matched with the same walk filmed from another view.
    """
    enrolled: set[Label] = set()
    for person in {label.person for label in labels}:
        walks = [label for label in labels if label.person == person]
        half = sorted({label.condition for label in walks})[1::2]
        enrolled |= {label for label in walks if label.condition in half} or set(walks[: (len(walks) + 1) // 2])
    return enrolled


def fit_calibration(probes: Sequence[Sample], walks: Sequence[Sample], fingerprint: str) -> Calibration:
    """Fit a calibration by searching for `probes` among the enrolled `walks`, which must have impostor scales."""
    trials = Trials(probes, walks)
    distances = trials.distances / trials.impostor_scales
    probe_people, walk_people = (np.array([sample.label.person for sample in side]) for side in (probes, walks))
    probe_views, walk_views = (np.array([sample.label.view for sample in side]) for side in (probes, walks))
    same_person, same_view = probe_people[:, None] == walk_people, probe_views[:, None] == walk_views
    if not (same_view & ~same_person).any():
        raise DataError(
            "No two people share a view. Name each view after its camera, leave views out, or give --by-camera if the "
            "layout is person/camera/clip."
        )

    people = np.unique(walk_people)
    pair_count, walks_each = math.comb(len(people), 2), len(walks) / len(people)
    share = min(max(_TAIL_SHARE, _MIN_TAIL_PAIRS / pair_count), 0.5)
    impostor_distances = distances[same_view & ~same_person]  # same-view impostors are the closest ones
    tail = fit_tail(impostor_distances, share)
    # Measure how much the false match rate rises when a probe is compared with all of a person's walks instead of one.
    # This gives `walk_power`.
    nearest = np.stack([distances[:, walk_people == person].min(1) for person in people], 1)
    is_in_tail = nearest[probe_people[:, None] != people] <= tail.compute_quantile(share)
    rate_ratio = max(float(is_in_tail.mean()) / share, 1)
    genuine_distances = distances[same_person & same_view if (same_person & same_view).any() else same_person]
    calibration = Calibration(
        model=fingerprint,
        people=len(people),
        walks_each=walks_each,
        resolution=max(1 / pair_count, 5 / len(probes)),
        tail=tail,
        walk_power=min(max(math.log(rate_ratio) / math.log(walks_each), 0.1), 1) if walks_each >= 2 else 1,
        search_rate=_IDEAL_SEARCH_RATE,
        yardstick=median(walk.impostor_scale for walk in walks if walk.impostor_scale),
        magnitude=median(sample.magnitude for sample in (*probes, *walks)),
        own=max(float(np.median(genuine_distances)), 1e-6),
        likelihood=fit_likelihood(genuine_distances, impostor_distances, len(people)),
    )
    impostors, genuine = trials.run_searches(strangers=True), trials.run_searches(strangers=False)
    if len(people) >= _MIN_COHORT_PEOPLE:
        search_rate = max(_MIN_SEARCH_RATE, fit_search_rate(impostors, calibration))
        calibration = calibration.model_copy(update={"search_rate": search_rate})
    return calibration.model_copy(update={"trade_off": _measure_trade_off(impostors, genuine, calibration)})


def fit_tail(distances: Values, share: float) -> Tail:
    """The maximum-likelihood power law for the nearest `share` of `distances` (Hill's estimator)."""
    threshold = float(np.quantile(distances, share))
    tail_distances = distances[(distances > 0) & (distances < threshold)]
    if not len(tail_distances):
        raise DataError("Different people have the same embedding. Check the labels, and that the model is trained.")
    scale = float(np.log(threshold / tail_distances).mean())
    return Tail(reach=threshold / share**scale, scale=scale)


def fit_search_rate(
    impostors: Sequence[LabelledSearch], calibration: Calibration, shares: Sequence[float] = _SEARCH_SHARES
) -> float:
    """The smallest `search_rate` that does not understate any of the false match rates `shares` among `impostors`."""
    scores = []
    for trial in impostors:
        search, best = trial.search, trial.search.neighbours[0]
        scorer, scale = Scorer(calibration, search.people, search.walks), trial.impostor_scales[best.walk_id]
        scores.append(scorer.compute_score(best.distance, scale, get_cohort_distances(best, search)))
    quantiles = np.maximum(np.quantile(scores, shares), 1e-3)
    return float((np.array(shares) / quantiles ** (1 / calibration.tail.scale)).max())


def _measure_trade_off(
    impostors: Sequence[LabelledSearch], genuine: Sequence[LabelledSearch], calibration: Calibration
) -> tuple[dict[str, float], ...]:
    return tuple(
        {
            "target": target,
            "strangers_named": fmean(trial.find_named_person(calibration, target) is not None for trial in impostors),
            "known_named": fmean(trial.find_named_person(calibration, target) == trial.person for trial in genuine),
        }
        for target in TARGETS
    )


def read_splits(root: Path, train: str | None, calibrate: str | None, options: CorpusOptions) -> tuple[Corpus, Corpus]:
    """Read the training corpus and the held-out calibration corpus, which share no person.

    A network separates its own training people too well for them to give realistic impostor scores.
    """
    corpus = read_corpus(root, f"{train},{calibrate}" if train and calibrate else train, options)
    people = corpus.people
    stride = max(1, min(HELD_OUT_STRIDE, len(people) // MIN_PEOPLE))
    held_out_people = set(filter(build_people_filter(calibrate), people) if calibrate else people[::-stride])
    training = corpus.where(lambda label: label.person not in held_out_people)
    held_out = corpus.where(lambda label: label.person in held_out_people)
    if not training.walks or not held_out.walks:
        raise DataError(
            f"Of {len(people)} people, {len(held_out_people)} are held out for calibration, which needs {MIN_PEOPLE}, "
            "and training needs others. Add people, or check --people and --calibrate-on."
        )
    select_usable_walks(held_out)  # raises DataError now, before training, if there is too little to calibrate on
    return training, held_out
