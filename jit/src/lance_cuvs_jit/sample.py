"""The training sample on the GPU, once it has its partitions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.numerics.scaler import EXAMPLES, Scaler
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs.training.contract import SHORTLIST, Pricer
from lance_cuvs.training.search_codes.neighbours import chunk_rows
from lance_cuvs.training.search_codes.training import MOST_PAIRS, MOST_QUERIES, most_coded
from lance_cuvs_jit.assigner import Assigner, CentroidTable
from lance_cuvs_jit.descent import DescentTables, scratch_values
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import BLOCK_WARPS, GROUPS, blocks_of

assert GROUPS == SHORTLIST, "`shortlists` hands training the kernel's groups as they are"


def sample_memory(shape: ModelShape, rows: int) -> int:
    coded, dimension = most_coded(rows), shape.dimension
    coding = 4 * scratch_values(shape, coded) + coded * shape.code_bytes + 20 * MOST_PAIRS
    coding += 8 * (shape.sub_spaces.size + MOST_QUERIES) * dimension
    queries = MOST_QUERIES * (8 * dimension + 1) + Assigner.memory(MOST_QUERIES, dimension)
    searching = queries + CentroidTable.memory(chunk_rows(rows), dimension) + 4 * chunk_rows(rows)
    return coding + DescentTables.memory(shape) + searching


class JitSample:
    """The partitioned sample on the GPU. `rows` is `DevicePartitions.quantized_arguments()`."""

    def __init__(
        self, kernels: Kernels, workspace: Workspace, shape: ModelShape, rows: dict[str, Any]
    ) -> None:
        self._kernels, self._workspace, self._shape, self._rows = kernels, workspace, shape, rows
        self.num_points = rows["count"]
        empty, most = partial(DeviceArray.empty, workspace), most_coded(self.num_points)
        self._chosen = empty(max(most, chunk_rows(self.num_points)), np.int32)
        self._scratch = empty(scratch_values(shape, most), np.float32)

    @cached_property
    def _labels(self) -> NDArray[np.uint32]:
        return self._workspace.fetch(self._rows["labels"].pointer, (self.num_points,), np.uint32)

    def labels(self, points: NDArray[np.int32]) -> NDArray[np.uint32]:
        return self._labels[points]

    def quantized(self, points: NDArray[np.int32], scale: float) -> NDArray[np.float32]:
        self._gather(points, self._scratch, scale)
        shape = len(points), self._shape.dimension
        return self._workspace.fetch(self._scratch.pointer, shape, np.float32)

    def pricer(
        self, queries: NDArray[np.float64], points: NDArray[np.int32], scale: float
    ) -> Pricer:
        workspace, shape, spaces = self._workspace, self._shape, self._shape.sub_spaces
        distinct, places = np.unique(points, return_inverse=True)
        hold, empty = partial(DeviceArray.of, workspace), partial(DeviceArray.empty, workspace)
        tables, rows = DescentTables(self._kernels, workspace, shape), self._rows.copy()
        rows["chosen"], codes = (
            hold(distinct, np.int32),
            empty(len(distinct) * shape.code_bytes, np.uint8),
        )
        codebook, costs = (
            empty(spaces.size * shape.dimension, np.float64),
            empty(points.size, np.float64),
        )
        cost_pairs = partial(
            self._kernels.launch, workspace, "cost_pairs", blocks_of(points.size, BLOCK_WARPS),
            **rows, places=hold(places, np.int32), num_pairs=points.size, per_query=points.shape[1],
            queries=hold(queries, np.float64), codes=codes, code_bytes=shape.code_bytes,
            codebook=codebook, num_codes=spaces.size, width=spaces.width, out=costs,
        )  # fmt: skip

        def price(model: Model | None) -> NDArray[np.float64]:
            if model is not None:
                words = model.codebook.astype(np.float64)
                workspace.upload(codebook.pointer, words)
                tables.use(model, model.loss or SearchLoss.of_nearest(shape.dimension, scale))
                tables.encode(
                    workspace, **rows, num_chosen=len(distinct), scratch=self._scratch, out=codes
                )
            cost_pairs(decoding=model is not None)
            return workspace.fetch(costs.pointer, points.shape, np.float64)

        return price

    def shortlists(
        self, queries: NDArray[np.float64], chunks: list[NDArray[np.int32]]
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.intp]]]:
        """Shortlist each chunk by the nearest-centroid kernel, with its points as centroids."""
        kernels, workspace, (count, dimension) = self._kernels, self._workspace, queries.shape
        by_dot = self._shape.metric.by_dot
        table = CentroidTable(kernels, workspace, max(map(len, chunks)), dimension, by_dot)
        examples = chunks[0][:: -(-len(chunks[0]) // EXAMPLES)]
        self._gather(examples, table.values, residual=False)
        fetched = workspace.fetch(table.values.pointer, (1, len(examples), dimension), np.float64)
        table.use_scaler(Scaler.fit(fetched, by_dot))

        held = DeviceArray.of(workspace, queries, np.float64)
        assigner = Assigner(kernels, workspace, count, dimension)
        rows = DeviceRows.packed(held.pointer, count, dimension, held.dtype)
        assigner.screen(rows, DeviceArray.empty(workspace, count, np.uint8), self._shape.metric)
        assigner.narrow(table)
        for chunk in chunks:
            self._gather(chunk, table.values, residual=False)
            table.refresh(len(chunk))
            assigner.shortlist(table, table.biases)
            scores, places = assigner.fetch_shortlist(workspace)
            # A query that float16 cannot hold may have any place.
            yield scores, places.clip(0, len(chunk) - 1).astype(np.intp)

    def _gather(
        self, points: NDArray[np.int32], out: DeviceArray, scale: float = 1.0, **changes: Any
    ) -> None:
        self._workspace.upload(self._chosen.pointer, np.asarray(points, np.int32))
        self._kernels.launch(
            self._workspace, "gather_quantized", len(points), **(self._rows | changes),
            chosen=self._chosen, scale=scale, out=out, out_itemsize=out.dtype.itemsize,
        )  # fmt: skip
