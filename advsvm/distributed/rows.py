"""The trainers' rows on Dask workers, where each round is a pure step from one state to the next.

Dask may therefore spill a state, and rebuilds a lost one exactly by replaying its steps.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from advsvm.certify.families.rows import Sums, combine
from advsvm.distributed.blocks import Workers, size_of
from advsvm.trainers.rows import Chunk

MEMORY_SHARE = 1 / 16  # of a thread's memory for one bundle, which is copied while it is spilled


@dataclass(frozen=True)
class Bundle:
    """The chunks that one task works through, and the sum of their latest results."""

    chunks: list[Chunk]
    size: int
    sums: Any = None

    def __sizeof__(self) -> int:
        return self.size


class DaskRows:
    """Rows in one bundle for each worker thread, or in more if so large a bundle would not fit.

    A round sends one message to each bundle and gets one back, however many rows it holds.
    """

    def __init__(self, workers: Workers, parts: list, sizes: list[int], n_classes: int) -> None:
        """``parts`` are held bundles, with these ``sizes`` in bytes."""
        self.workers, self.n_classes = workers, n_classes
        self.latency = 0.02 if workers.client else 0.0
        self.bundles = _spread(workers.client, parts, sizes) if workers.client else parts

    def reduce(self, function: Callable[..., Sums], *args: Any) -> Sums:
        """Fold ``function(chunk, *args)`` over all chunks."""
        self.bundles = self.workers.map(partial(_step, function, args), self.bundles)
        return reduce(combine, self.workers.collect(_sums, self.bundles))


def bundle(chunks: list[Chunk], n_classes: int) -> Bundle:
    """Wrap chunks, and count the state that training will give them."""
    size = 0
    for chunk in chunks:
        moves = chunk.X.shape[1] if chunk.limits else 0
        size += footprint(size_of(chunk.X), len(chunk.y), n_classes, moves)
    return Bundle(chunks, size)


def footprint(data: int, rows: int, n_classes: int, moves: int) -> int:
    """The bytes of ``data`` together with its rows' labels, weights and state.

    That has a few numbers for each class, and under `Limits` a few ``moves`` of so many entries.
    """
    return data + 8 * rows * (4 + 4 * n_classes * (1 + moves))


def _step(function: Callable[..., Sums], args: tuple, old: Bundle) -> Bundle:
    chunks = [copy.copy(chunk) for chunk in old.chunks]
    for chunk in chunks:
        chunk.state = dict(chunk.state)
    return Bundle(chunks, old.size, reduce(combine, (function(c, *args) for c in chunks)))


def _sums(held: Bundle) -> Sums:
    return held.sums


def _merge(*parts: Bundle) -> Bundle:
    return Bundle([c for part in parts for c in part.chunks], sum(part.size for part in parts))


def _spread(client: Any, parts: list, sizes: list[int]) -> list:
    """Merge the parts into bundles of even size, moving as few as that allows."""
    from distributed import wait

    wait(parts)
    holders, threads = client.who_has(parts), client.nthreads()
    order = sorted(range(len(parts)), key=lambda i: min(holders[parts[i].key], default=""))
    slots = [worker for worker in sorted(threads) for _ in range(threads[worker])] or [None]
    known = client.scheduler_info()["workers"].values()
    room = min(
        (w["memory_limit"] / w["nthreads"] for w in known if w["memory_limit"]), default=2**34
    )
    each = int(np.ceil(sum(sizes) / (len(slots) * room * MEMORY_SHARE)))
    ordered = np.array(sizes)[order]
    groups = ((ordered.cumsum() - ordered / 2) / ordered.sum() * len(slots) * each).astype(int)
    return [
        client.submit(
            _merge,
            *(parts[i] for i in np.array(order)[groups == group]),
            workers=slots[group // each],
            allow_other_workers=len(threads) > 0,
            pure=False,
        )
        for group in np.unique(groups)
    ]
