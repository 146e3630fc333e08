"""Tiled Householder QR. With one tile column and several domains, it is TSQR."""

from .factorization import TiledFactors, factor_tiles
from .reflectors import apply_q, apply_qt
from .schedule import BlockQRSchedule
from .tile_layout import TileLayout, select_tile_layout

__all__ = [
    "BlockQRSchedule",
    "TileLayout",
    "TiledFactors",
    "apply_q",
    "apply_qt",
    "factor_tiles",
    "select_tile_layout",
]
