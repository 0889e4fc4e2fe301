"""Build, commit and search an index over made-up vectors. Runs anywhere."""

import tempfile

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs

rng = np.random.default_rng(0)
topics = rng.standard_normal((100, 64), np.float32)
vectors = topics[rng.integers(100, size=20_000)] + rng.standard_normal((20_000, 64), np.float32)

with tempfile.TemporaryDirectory() as folder:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 64)
    table = pa.table({"id": np.arange(len(vectors)), "vector": column})
    dataset = lance.write_dataset(table, f"{folder}/demo.lance")

    commit = lance.LanceDataset.commit_existing_index_segments
    result = lance_cuvs.maintain_index(
        dataset, metric_type="cosine", num_partitions=32, commit=commit
    )

    report = result.report
    seconds = report.seconds["total"]
    print(f"Indexed {report.rows_indexed:,} rows on {report.backend} in {seconds:.1f} s")
    print(*report.notes, sep="\n")
    search = {"k": 5, "minimum_nprobes": 4, "refine_factor": 10}
    nearest = {"column": "vector", "q": vectors[42], **search}
    found = dataset.to_table(columns=["id", "_distance"], nearest=nearest)
    print("Nearest to row 42:", found["id"].to_pylist())
