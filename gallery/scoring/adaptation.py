"""A model's adaptation to one site's cameras. `gaitdef trial --out` fits it, and docs/trial.md explains it.

A camera adds the same offset to everyone's embedding, so one person's walks from two cameras lie far apart. For such a
pair, both embeddings are centred by their camera's mean. Their distance is then mapped onto the calibration's impostor
distribution, so that the decision rule applies unchanged, and one search can rank adapted and unadapted pairs together.

Every other pair is left as it is: walks from one camera, and walks whose source is absent or unknown. Centring does
not help those, and it brings people who share a mask fault closer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gaitdef.gallery.embedding import Embedding, Floats, compute_distances
from gaitdef.gallery.scoring.calibration import Calibration, CameraPair, StoredAdaptation, Tail

_STORED_DTYPE = "<f2"
_MEAN_WEIGHT = 0.8  # shrinks each mean towards zero, since a mean of few people is a noisy estimate


@dataclass(frozen=True)
class Centring:
    """The transform of embeddings. It covers the strips that `conditions` spans, and so not the cadence strip."""

    conditions: Floats  # (directions, strips, dim): the model's condition directions. There may be none
    means: Mapping[str, Floats]  # (strips, dim) by camera, of the output of `suppress_conditions`
    whitening: Floats | None = None  # (strips, dim, dim): the adapted head, applied after centring

    def suppress_conditions(self, embeddings: Floats) -> Floats:
        """The (N, strips, dim) unit strips of `embeddings`, shrunk along the condition directions."""
        direction_count, strip_count, dim = self.conditions.shape
        rows = _normalise_strips(embeddings[:, :strip_count]).reshape(len(embeddings), strip_count * dim)
        directions = self.conditions.reshape(direction_count, strip_count * dim)
        return _normalise_strips((rows - rows @ directions.T @ directions).reshape(-1, strip_count, dim))

    def measure_similarities(self, suppressed: Floats, camera: str) -> Floats:
        """The component of each row of `suppressed` along the mean of `camera`, as a multiple of that mean."""
        mean = self.means[camera]
        return np.asarray(np.einsum("nsd,sd->n", suppressed, mean) / (np.vdot(mean, mean) + 1e-12), np.float32)

    def centre(self, embeddings: Floats, cameras: Sequence[str], suppressed: Floats | None = None) -> Floats:
        """Transforms each embedding by its camera's mean. `suppressed` is a precomputed `suppress_conditions`."""
        strips = self.suppress_conditions(embeddings) if suppressed is None else suppressed
        strips = strips - np.float32(_MEAN_WEIGHT) * np.array([self.means[camera] for camera in cameras])
        if self.whitening is not None:
            strips = (strips.transpose(1, 0, 2) @ self.whitening).transpose(1, 0, 2)
        centred, strip_count = embeddings.copy(), strips.shape[1]
        # A strip's length is its weight in the distance.
        centred[:, :strip_count] = _normalise_strips(strips) * _compute_lengths(embeddings[:, :strip_count])
        return centred


def map_distances(distances: Floats, pair: CameraPair, tail: Tail) -> Floats:
    """Maps centred `distances` to the distances that have the same impostor rate under the calibration's `tail`."""
    ratios = np.power(distances / np.float32(pair.tail.reach), np.float32(tail.scale / pair.tail.scale))
    return np.asarray(ratios * (pair.impostor_scale * tail.reach), np.float32)


def map_impostor_scales(impostor_scales: Floats, pair: CameraPair) -> Floats:
    """The scales that go with `map_distances`. They are constant, except below those of the walks that were fitted.

    A lower scale indicates a mask fault that the fit has not seen, so it tightens the threshold in proportion.
    """
    return np.asarray(np.minimum(impostor_scales / pair.min_impostor_scale, 1) * pair.impostor_scale, np.float32)


@dataclass(frozen=True)
class Adaptation:
    centring: Centring
    pairs: Sequence[CameraPair]
    tail: Tail  # the calibration's
    min_similarities: Mapping[str, float]  # by camera

    def verify_sources(self, embeddings: Floats, sources: Sequence[str | None]) -> list[str | None]:
        """`sources`, with None for each walk that is less like its camera's mean than any walk of the trial was.

        That camera has been moved or replaced, or shares its name with another. A wrong mean brings strangers closer.
        """
        verified = list(sources)
        for camera, min_similarity in self.min_similarities.items():
            if indices := [index for index, source in enumerate(sources) if source == camera]:
                suppressed = self.centring.suppress_conditions(embeddings[indices])
                for position in np.flatnonzero(self.centring.measure_similarities(suppressed, camera) < min_similarity):
                    verified[indices[position]] = None
        return verified

    def get_pairs(self, source: str | None) -> dict[str | None, CameraPair]:
        """The adapted pairs that include `source`, by the other camera. Empty for an unknown or absent source."""
        pairs = (pair for pair in self.pairs if source in pair.cameras)
        return {camera: pair for pair in pairs for camera in pair.cameras if camera != source}

    def compute_distances(
        self, probe: Embedding, source: str | None, walks: Floats, walk_sources: Sequence[str | None]
    ) -> Floats:
        """Distances from `probe`, which came from `source`, to each of `walks`."""
        distances = compute_distances(probe, walks)
        for camera, pair in self.get_pairs(source).items():
            indices = [index for index, walk_source in enumerate(walk_sources) if walk_source == camera]
            if source and camera and indices:
                embeddings = np.concatenate([probe[None], walks[indices]])
                centred = self.centring.centre(embeddings, [source, *[camera] * len(indices)])
                distances[indices] = map_distances(compute_distances(centred[0], centred[1:]), pair, self.tail)
        return distances

    def adapt_scales(self, impostor_scales: Floats, source: str | None, walk_sources: Sequence[str | None]) -> Floats:
        """The scales for `compute_distances`, given each walk's result from `combine_scales`."""
        adapted = impostor_scales.copy()
        for camera, pair in self.get_pairs(source).items():
            indices = [index for index, walk_source in enumerate(walk_sources) if walk_source == camera]
            adapted[indices] = map_impostor_scales(impostor_scales[indices], pair)
        return adapted


def encode_adaptation(
    centring: Centring, pairs: Sequence[CameraPair], min_similarities: Mapping[str, float]
) -> StoredAdaptation:
    cameras = sorted({camera for pair in pairs for camera in pair.cameras})
    means = {camera: centring.means[camera].astype(_STORED_DTYPE).tobytes() for camera in cameras}
    whitening = None if centring.whitening is None else centring.whitening.astype(_STORED_DTYPE).tobytes()
    limits = {camera: min_similarities[camera] for camera in cameras}
    return StoredAdaptation(means=means, min_similarities=limits, whitening=whitening, pairs=tuple(pairs))


def decode_adaptation(calibration: Calibration, conditions: Floats) -> Adaptation | None:
    """The calibration's adaptation, if it has one. Raises ValueError if its arrays do not fit `conditions`."""
    if (stored := calibration.adaptation) is None:
        return None

    def decode_array(content: bytes, *shape: int) -> Floats:
        array = np.frombuffer(content, _STORED_DTYPE).astype(np.float32).reshape(*conditions.shape[1:], *shape)
        return np.asarray_chkfinite(array)

    means = {camera: decode_array(content) for camera, content in stored.means.items()}
    if not set(means) == set(stored.min_similarities) == {camera for pair in stored.pairs for camera in pair.cameras}:
        raise ValueError("`means`, `min_similarities` and `pairs` have different cameras")
    whitening = decode_array(stored.whitening, conditions.shape[2]) if stored.whitening else None
    return Adaptation(Centring(conditions, means, whitening), stored.pairs, calibration.tail, stored.min_similarities)


def _compute_lengths(strips: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("nsd,nsd->ns", strips, strips))[..., None], np.float32)


def _normalise_strips(strips: Floats) -> Floats:
    return np.asarray(strips / np.maximum(_compute_lengths(strips), np.float32(1e-12)), np.float32)
