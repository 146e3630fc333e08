"""Downsampling of large scatter plots that preserves their density, outliers and rare groups."""

import numpy as np


def assign_grid_cells(x: np.ndarray, y: np.ndarray, x_bins: int, y_bins: int) -> np.ndarray:
    """Return the flat cell index of each point, in a grid over the bounding box of the points."""
    return _assign_bins(x, x_bins) * y_bins + _assign_bins(y, y_bins)


def _assign_bins(values: np.ndarray, bin_count: int) -> np.ndarray:
    scaled = (values - values.min()) * (bin_count / (np.ptp(values) or 1))
    return np.minimum(scaled.astype(np.int32), bin_count - 1)


def downsample_points(
    cell_indices: np.ndarray, sample_size: int, group_codes: np.ndarray | None = None
) -> np.ndarray:
    """Return the indices of the points to draw.

    They are the union of `sample_size` random points, which show the density; one point from each
    occupied grid cell, which keeps the outliers; and up to ``sample_size // 100`` points from each
    group. Their order is random, so that a group that is last in the data does not hide the others.
    """
    point_count = len(cell_indices)
    rng = np.random.default_rng(0)
    order = rng.permutation(point_count)
    if point_count <= sample_size:
        return order
    ranks = np.arange(point_count)
    is_selected = ranks < sample_size
    first_rank_by_cell = np.full(cell_indices.max() + 1, point_count)
    np.minimum.at(first_rank_by_cell, cell_indices[order], ranks)
    is_selected[first_rank_by_cell[first_rank_by_cell < point_count]] = True
    if group_codes is not None:
        shuffled_codes = group_codes[order]
        for code in np.flatnonzero(np.bincount(shuffled_codes)):
            is_selected[np.flatnonzero(shuffled_codes == code)[: sample_size // 100]] = True
    return rng.permutation(order[is_selected])
