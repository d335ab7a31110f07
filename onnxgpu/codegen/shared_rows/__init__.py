"""Reductions that `rows.py` would do badly: of rows too long for one block, or whose elements lie among other rows'.

Group and instance norms over channels-last feature maps are both. Blocks take tiles of adjacent channels, and share the
pixels. A norm is then one launch if a block or a cluster can hold a tile, and else two: the statistics, and the rest.
"""
