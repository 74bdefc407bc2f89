"""The calibration and the adaptation of the model in use, and the quality check that depends on them."""

import logging
from dataclasses import replace
from statistics import median

from gaitdef.gallery.scoring import score
from gaitdef.gallery.scoring.adaptation import Adaptation, decode_adaptation
from gaitdef.gallery.scoring.calibration import (
    MIN_QUALITY,
    Calibration,
    compute_quality,
    convert_calibration,
    read_calibration,
)
from gaitdef.model import synthetic
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import ModelError, Purpose, WalkError
from gaitdef.model.passes import Pass
from gaitdef.model.silhouette.reading import convert_masks_to_walk

# Format 1 does not record a typical walk's impostor scale and magnitude, so they are measured on synthetic walkers
# and multiplied by these real-to-synthetic ratios. They held within 5% for both models that were measured.
_SCALE_RATIO, _MAGNITUDE_RATIO = 1.2, 0.8
_VIEWS = (18.0, 54.0, 90.0, 126.0)
log = logging.getLogger("gaitdef")


def load_calibration(embedder: Embedder) -> Calibration | None:
    """The model's calibration, or None, with the reason logged. Converting an old format runs the network."""
    stored = embedder.calibration
    if stored.get("format") == 1 and stored.get("model") == embedder.first_fingerprint:
        log.warning("Converted the model's calibration from an earlier format. `gaitdef calibrate` gives a closer fit.")
        stored = convert_calibration(stored, embedder.fingerprint, *_estimate_typical_walk(embedder))
    return read_calibration(stored, embedder.fingerprint)


def load_adaptation(embedder: Embedder, calibration: Calibration | None) -> Adaptation | None:
    """The model's adaptation to a site's cameras, if it has one. Raises ModelError if it is damaged."""
    if calibration is None or calibration.adaptation is None:
        return None
    try:
        return decode_adaptation(calibration, embedder.conditions)
    except ValueError as error:
        raise ModelError(f"The model's adaptation is damaged: {error}. Run `gaitdef trial --out` again.") from error


def _estimate_typical_walk(embedder: Embedder) -> tuple[float, float]:
    """Estimate a typical real walk's impostor scale and magnitude from synthetic walkers."""
    impostor_scales, magnitudes = [], []
    for person, view in enumerate(_VIEWS):
        walk = embedder.prepare(convert_masks_to_walk(synthetic.render_walk(person, view=view, frames=75)).clip())
        reference = score.build_reference(*embedder.measure([walk, *embedder.perturb_walk(walk)]), len(walk))
        impostor_scales.append(reference.impostor_scale)
        magnitudes.append(reference.magnitude)
    return _SCALE_RATIO * median(impostor_scales), _MAGNITUDE_RATIO * median(magnitudes)


def apply_quality_check(source: Pass, magnitude: float, calibration: Calibration | None, purpose: Purpose) -> Pass:
    """Add the quality score to a pass, or refuse its enrolment if that is too low. A probe is never refused here."""
    if calibration is None or source.walk is None:
        return source
    quality = round(compute_quality(magnitude, calibration), 2)
    if purpose == "enrol" and quality < MIN_QUALITY:
        refusal = WalkError(
            "low_quality",
            f"The walk's quality is {quality}, and it takes {MIN_QUALITY} to enrol: the model finds little in it to "
            "tell one person from another. Check that the masks show one whole person, or film them again.",
        )
        return replace(source, outcome=refusal)
    return replace(source, outcome=replace(source.walk, quality=quality))
