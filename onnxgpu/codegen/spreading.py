"""Keeps the blocks of a small grid apart.

With dependent launch, they are placed while an earlier kernel holds most multiprocessors. As many as fit then crowd
onto the few that have room, and the launch takes as long as one that fills the GPU.
"""

from __future__ import annotations

from onnxgpu.ir.expr import Expr
from onnxgpu.plan.options import Target

MOST_SPREAD_BLOCKS = 3  # for each multiprocessor


def fair_share(target: Target, blocks: int, cluster: int = 1) -> int:
    """Returns how many blocks a multiprocessor must hold for all to run at once. Large clusters leave some unused."""
    usable = target.multiprocessors if cluster <= 2 else max(1, target.multiprocessors * 6 // 7)
    return max(1, -(-blocks // usable))


def reserved_bytes(target: Target, blocks: Expr, static_bytes: int, cluster: int = 1) -> int:
    """Returns the dynamic shared memory to ask for, so that no multiprocessor has room for more than its share."""
    if not target.has_dependent_launch or not blocks.is_const:
        return 0
    share = fair_share(target, blocks.attr, cluster)
    return max(0, target.shared_memory // (share + 1) + 1024 - static_bytes) if share <= MOST_SPREAD_BLOCKS else 0
