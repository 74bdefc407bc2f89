"""Synthetic traces, in which each user visits five random locations."""

import numpy as np
import pandas as pd
import pytest

from gaitdef.traces.source import Source


def generate_source(user_count=6, day_count=15, shared_locations=False):
    """Generates eight fixes a day for each user. With `shared_locations`, users are statistically identical."""
    rng = np.random.default_rng(0)
    locations = rng.uniform((48.82, 2.30), (48.88, 2.38), (user_count, 5, 2))
    user, day, visit = np.indices((user_count, day_count, 8)).reshape(3, -1)
    lat, lon = locations[0 if shared_locations else user, rng.integers(5, size=len(user))].T
    time = 1_704_067_200.0 + 86_400 * day + 3600 * (8 + visit) + rng.integers(1800, size=len(user))
    return Source(pd.DataFrame({"user": user, "time": time, "lat": lat, "lon": lon}), {})


@pytest.fixture
def make_source():
    return generate_source


@pytest.fixture
def synthetic_csv(tmp_path):
    fixes = generate_source().fixes
    fixes.assign(user="\x1b[31mperson-" + fixes["user"].astype(str)).to_csv(tmp_path / "fixes.csv", index=False)
    return tmp_path / "fixes.csv"
