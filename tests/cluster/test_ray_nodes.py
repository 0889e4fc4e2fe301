import lance
import numpy as np
import pyarrow as pa
from local_ray import (
    another_node,
    local_ray,
    run_out_of_patience,
    start_workers_together,
    stored_rows,
)

import lance_cuvs
from samples import blobs


def test_a_build_on_s3_outlives_a_lost_node(s3, monkeypatch):
    vectors, remote = blobs(4000, 32), {"storage_options": s3.options}
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)})
    dataset = lance.write_dataset(table, s3.uri("nodes/table"), max_rows_per_file=1500, **remote)
    options = {"index_type": "IVF_RQ", "num_partitions": 16, "backend": "cpu", **remote}

    def progress(stage, done, total):
        if stage in kills:
            lost = kills.pop(stage)()
            run_out_of_patience(monkeypatch, lost.values())

    with local_ray() as ray, another_node(ray) as kill, another_node(ray):
        start_workers_together(ray, monkeypatch, most=4)  # so each has work when a node is lost
        alone = lance_cuvs.build_segment(dataset, "vector", **options)
        kills = {"encode": kill}
        segment = lance_cuvs.build_segment(
            dataset, "vector", executor="ray", artifact_uri=s3.uri("nodes/shards"),
            progress=progress, **options,
        )  # fmt: skip
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))

    assert not kills
    assert [device.failure is None for device in segment.report.devices].count(True) == 3
    assert stored_rows(dataset, segment, **remote) == stored_rows(dataset, alone, **remote)
    nearest = {"column": "vector", "q": vectors[:50], "k": 1, "nprobes": 16}
    found = dataset.to_table(["vector", "_distance"], nearest=nearest).sort_by("query_index")
    np.testing.assert_array_equal(np.stack(found["vector"].to_pylist()), vectors[:50])
