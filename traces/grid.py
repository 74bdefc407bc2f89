"""Square cells anywhere on Earth, areas and distances. Every size and distance is in metres."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from gaitdef.traces import TraceError

_EARTH_RADIUS = 6_371_000.0
_METRES_PER_DEGREE = _EARTH_RADIUS * np.pi / 180
_ROW_STRIDE = 1 << 32  # a cell's id is row * _ROW_STRIDE + column


class Area(NamedTuple):
    south: float
    north: float
    west: float
    east: float

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            area = cls(-90, 90, -180, 180) if text == "all" else cls(*map(float, text.split(",")))
        except TypeError, ValueError:
            area = cls(0, 0, 0, 0)
        if not (-90 <= area.south < area.north <= 90 and abs(area.west) <= 180 and abs(area.east) <= 180):
            raise TraceError(f"--area takes 'all' or SOUTH,NORTH,WEST,EAST, such as 39,41,115,117; not {text!r}.")
        return area

    def contains(self, fixes: pd.DataFrame) -> pd.Series:
        """Returns a mask of `fixes`. An area with `west` > `east` crosses the 180th meridian."""
        above_west, below_east = fixes["lon"] >= self.west, fixes["lon"] <= self.east
        in_longitude = above_west & below_east if self.west <= self.east else above_west | below_east
        return fixes["lat"].between(self.south, self.north) & in_longitude


def compute_cell_ids(fixes: pd.DataFrame, cell_size: float) -> np.ndarray:
    """Returns each fix's cell id. Each grid row has its own width in degrees, so cells are square at any latitude."""
    rows = ((fixes["lat"].to_numpy() + 90) * (_METRES_PER_DEGREE / cell_size)).astype(np.int64)
    first_row = rows.min()
    widths = _compute_row_geometry(np.arange(first_row, rows.max() + 1), cell_size)[1][rows - first_row]
    return np.asarray(rows * _ROW_STRIDE + ((fixes["lon"].to_numpy() + 180) / widths).astype(np.int64))


def compute_cell_centres(cell_ids: np.ndarray, cell_size: float) -> pd.DataFrame:
    rows, columns = np.divmod(cell_ids, _ROW_STRIDE)
    lat, widths = _compute_row_geometry(rows, cell_size)
    return pd.DataFrame({"lat": lat, "lon": np.minimum((columns + 0.5) * widths - 180, 180)})


def _compute_row_geometry(rows: np.ndarray, cell_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each grid row's central latitude and cell width, in degrees."""
    lat = np.minimum((rows + 0.5) * cell_size / _METRES_PER_DEGREE - 90, 90)
    return lat, cell_size / _METRES_PER_DEGREE / np.cos(np.radians(lat))


def snap_to_grid(fixes: pd.DataFrame, cell_size: float | None) -> pd.DataFrame:
    """Moves each fix to the centre of its cell. Returns `fixes` unchanged if `cell_size` is None."""
    if cell_size is None:
        return fixes
    centres = compute_cell_centres(compute_cell_ids(fixes, cell_size), cell_size)
    return fixes.assign(lat=centres["lat"].to_numpy(), lon=centres["lon"].to_numpy())


def convert_to_cartesian(fixes: pd.DataFrame) -> np.ndarray:
    """Returns Earth-centred (x, y, z). Within a city, Euclidean distance between them is ground distance."""
    lat, lon = np.radians(fixes["lat"].to_numpy()), np.radians(fixes["lon"].to_numpy())
    axis_distance = _EARTH_RADIUS * np.cos(lat)
    return np.column_stack([axis_distance * np.cos(lon), axis_distance * np.sin(lon), _EARTH_RADIUS * np.sin(lat)])


def compute_step_distances(fixes: pd.DataFrame) -> np.ndarray:
    """Returns each fix's distance from the previous one, by the equirectangular approximation."""
    lat, lon = fixes["lat"].to_numpy(), fixes["lon"].to_numpy()
    lon_steps = np.abs(np.diff(lon, prepend=lon[0]))
    lon_steps = np.minimum(lon_steps, 360 - lon_steps) * np.cos(np.radians(lat, dtype=np.float32))
    return np.asarray(_METRES_PER_DEGREE * np.hypot(np.diff(lat, prepend=lat[0]), lon_steps))
