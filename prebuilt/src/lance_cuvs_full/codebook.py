"""The k-means step for a codebook, with cuVS finding every sub-vector's codeword at once.

cuVS's own training is balanced. It spends codewords on copies of one row, and too few on a tail.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.pq import unpacked
from lance_cuvs.training.kmeans import Placement, Step
from lance_cuvs_full import native
from lance_cuvs_full.arrays import FARTHEST_CENTROID, allocated, device_copy, refill
from lance_cuvs_full.clusters import find_means, gather

_UNUSED = 1000 * FARTHEST_CENTROID
"""The position of a growing codebook's unused codewords, as cuVS takes only whole codebooks."""


@contextmanager
def open_codebook(
    workspace: Workspace, resources: native.Resources, points: Any, shape: ModelShape
) -> Iterator[CuvsCodebook]:
    empty = np.zeros((1, shape.dimension)), np.zeros(shape.sub_spaces.shape)
    parts = [device_copy(workspace, each) for each in native.index_parts(*empty)]
    with native.precomputed_index(resources, shape.sub_spaces.bits, *parts) as index:
        yield CuvsCodebook(workspace, resources, points, shape, index, parts[0])


class CuvsCodebook:
    """The k-means clusters of a codebook. Points and codewords are scaled."""

    _codewords: NDArray[np.float64]
    # What the last `step` found, for `place`.
    _counts: NDArray[np.int64]
    _means: NDArray[np.float64]

    def __init__(
        self,
        workspace: Workspace,
        resources: native.Resources,
        points: Any,
        shape: ModelShape,
        index: c_void_p,
        borrowed: Any,
    ) -> None:
        """Allocate the buffers. `borrowed` is the array that `index` reads as its codebook."""
        self._workspace, self._resources, self._points = workspace, resources, points
        self._spaces, self._index, self._borrowed = shape.sub_spaces, index, borrowed
        self.num_subspaces, self.num_points = self._spaces.count, len(points)
        count, size, width = self._spaces.shape
        self._labels = allocated(workspace, (len(points),), np.uint32)
        self._codes = allocated(workspace, (len(points), shape.code_bytes), np.uint8)
        self._on_device = allocated(workspace, (count, size, width), np.float32)
        self._members = allocated(workspace, (count * size, width), np.float32)
        self._sums = allocated(workspace, (count, size, width + 2), np.float64)

    def seed(self, points: NDArray[np.int32]) -> None:
        self._adopt(self._sub_vectors(points, np.arange(self.num_subspaces)[:, None]))

    def centroids(self) -> NDArray[np.float64]:
        return self._codewords

    def step(self) -> Step:
        native.transform(self._resources, self._index, self._points, self._labels, self._codes)
        step, shifts = find_means(
            self._workspace, self._points, self._codes, self._spaces.bits, self._on_device,
            self._sums, used=self._codewords.shape[1],
        )  # fmt: skip
        self._counts, self._means = step.counts, self._codewords + shifts
        return step

    def place(self, placement: Placement) -> None:
        donors = np.arange(self.num_subspaces)[:, None], placement.donors
        members = self._codewords[donors]
        means = members.copy() if placement.frozen else self._means[donors]
        if (splits := placement.weights > 0).any():
            members[splits] = self._sub_vectors(self._chosen(placement), splits.nonzero()[0])
        self._adopt(members + (1 - placement.weights[..., None]) * (means - members))

    def _chosen(self, placement: Placement) -> NDArray[np.intp]:
        """Return the point towards which each split moves a codeword."""
        codes = self._workspace.fetch(self._codes.data.ptr, self._codes.shape, np.uint8)
        words, firsts = unpacked(codes, self._spaces), self._counts.cumsum(axis=1) - self._counts
        chosen = []
        for subspace in np.flatnonzero((placement.weights > 0).any(axis=1)):
            slots = subspace, placement.weights[subspace] > 0
            order = np.argsort(words[:, subspace], kind="stable")
            chosen.append(order[firsts[subspace, placement.donors[slots]] + placement.ranks[slots]])
        return np.concatenate(chosen)

    def _sub_vectors(self, points: NDArray[Any], subspaces: NDArray[Any]) -> NDArray[np.float64]:
        places, width = points * self.num_subspaces + subspaces, self._spaces.width
        every = self._points.reshape(-1, width)
        found = gather(self._workspace, every, places.ravel(), self._members)
        return self._workspace.fetch(found.data.ptr, (*places.shape, width), np.float32).astype(
            float
        )

    def _adopt(self, codewords: NDArray[np.float64]) -> None:
        whole = np.full(self._spaces.shape, _UNUSED, np.float32)
        whole[:, : codewords.shape[1]] = codewords
        self._codewords = whole[:, : codewords.shape[1]].astype(np.float64)
        refill(self._workspace, self._on_device, whole)
        refill(self._workspace, self._borrowed, whole.swapaxes(1, 2))
