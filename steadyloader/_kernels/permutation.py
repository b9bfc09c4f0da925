"""Shuffling and selecting seeds without a list of them all, so that a rank holds only its batch."""

import numpy as np

from steadyloader._kernels.jit import kernel
from steadyloader._kernels.streams import GOLDEN, mix
from steadyloader._kernels.vectors import chunks

ROUNDS, MIN_HALF_BITS = 8, 4  # of the Feistel network. Narrower halves need more rounds to mix.
BLOCK = 256  # `MaskIndex` keeps one int64 count of the set bits so far per this many nodes.


@kernel
def permute(positions: np.ndarray, count: int, key: int) -> None:
    """Replace each position by its image under a permutation of [0, count) that `key` chooses.

    A Feistel network permutes the next power of 4, and is applied again until it lands in range.
    """
    bits = np.uint64(MIN_HALF_BITS)
    while np.uint64(count - 1) >> bits >> bits:
        bits += np.uint64(1)
    half = (np.uint64(1) << bits) - np.uint64(1)
    for i in range(len(positions)):
        value = np.uint64(positions[i])
        while True:
            left, right, state = value >> bits, value & half, np.uint64(key)
            for _ in range(ROUNDS):
                state += GOLDEN
                left, right = right, left ^ (mix(mix(state) + right) & half)
            value = left << bits | right
            if value < np.uint64(count):
                break
        positions[i] = value


class MaskIndex:
    """Indexes like `mask.nonzero()`, so that no rank of a sharded epoch has to list the seeds.

    It costs 1.25 bits a node: the packed mask, and a running count for each `BLOCK`.
    """

    def __init__(self, mask: np.ndarray) -> None:
        blocks = -(-len(mask) // BLOCK)
        self.bits = np.zeros(blocks * BLOCK // 8, np.uint8)
        self._before = np.zeros(blocks + 1, np.int64)
        for part in chunks(blocks * BLOCK):
            piece = np.zeros(part.stop - part.start, bool)
            piece[: len(mask[part])] = mask[part]
            self.bits[part.start // 8 : part.stop // 8] = np.packbits(piece, bitorder="little")
            counts = piece.reshape(-1, BLOCK).sum(1)
            self._before[1:][part.start // BLOCK : part.stop // BLOCK] = counts
        np.cumsum(self._before, out=self._before)

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        """Return the n-th set node for each n in `positions`, which must be in range."""
        blocks = np.searchsorted(self._before, positions, "right") - 1
        nodes = blocks.astype(np.int64) * BLOCK
        _skip(self.bits, nodes, positions - self._before[blocks])
        return nodes


@kernel
def _skip(bits: np.ndarray, nodes: np.ndarray, counts: np.ndarray) -> None:
    """Advance `nodes[i]` past `counts[i]` set bits, and stop it on the next set bit."""
    for i in range(len(nodes)):
        node, left = nodes[i] - 1, counts[i]
        while left >= 0:
            node += 1
            left -= bits[node >> 3] >> (node & 7) & 1
        nodes[i] = node
