"""Block-term bilinear fusion layers that find their own ranks."""

from fusion.block import BlockFusion
from fusion.btd import BTDFusion
from fusion.pruner import LayerCollapseWarning, RankPruner

__all__ = ["BTDFusion", "BlockFusion", "LayerCollapseWarning", "RankPruner"]
