"""Evaluation protocols: which walks are probes and which are the gallery, for benchmarks and for other data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gaitdef.training.data.corpus import DataError, Label

WalkMask = NDArray[np.bool_]  # a flag for each walk
Cases = dict[str, tuple[WalkMask, WalkMask]]  # probes and gallery


@dataclass(frozen=True)
class Protocol:
    cases: Callable[[Sequence[Label]], Cases]
    camera: Callable[[Label], str] | None = None  # if given, rank-1 is averaged over pairs of different cameras
    train: str | None = None
    calibrate: str | None = None
    test: str | None = None


def split_by_condition(table: dict[str, tuple[str, str]]) -> Callable[[Sequence[Label]], Cases]:
    def build_cases(labels: Sequence[Label]) -> Cases:
        conditions = [label.condition for label in labels]
        return {
            name: (np.isin(conditions, probes.split()), np.isin(conditions, gallery.split()))
            for name, (probes, gallery) in table.items()
        }

    return build_cases


def split_in_halves(labels: Sequence[Label]) -> Cases:
    """The first half of each person's walks, in the order of their names, is enrolled and the rest probed."""
    people = np.array([label.person for label in labels])
    enrolled = np.zeros(len(labels), np.bool_)
    for person in np.unique(people):
        walks = sorted(np.flatnonzero(people == person).tolist(), key=labels.__getitem__)
        enrolled[walks[: (len(walks) + 1) // 2]] = True
    return {"all": (~enrolled, enrolled)}


_NORMAL_CONDITIONS = "nm-01 nm-02 nm-03 nm-04"
PROTOCOLS = {
    "casia-b": Protocol(
        split_by_condition(
            {
                "NM": ("nm-05 nm-06", _NORMAL_CONDITIONS),
                "BG": ("bg-01 bg-02", _NORMAL_CONDITIONS),
                "CL": ("cl-01 cl-02", _NORMAL_CONDITIONS),
            }
        ),
        camera=lambda label: label.view,
        train="001-074",
        calibrate="075-099",
        test="075-124",
    ),
    "ccpg": Protocol(
        split_by_condition(
            {
                "CL-FULL": ("U0_D0 U0_D0_BG", "U1_D1 U2_D2 U3_D3"),
                "CL-UP": ("U3_D3", "U0_D3"),
                "CL-DN": ("U1_D0", "U1_D1"),
                "BG": ("U0_D0_BG", "U0_D0"),
            }
        ),
        camera=lambda label: label.view.split("_")[0],
        train="000-099",
        test="100-199",
    ),
    "generic": Protocol(split_in_halves),
}


def get_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise DataError(f"The protocol {name!r} is not known. Use one of {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]
