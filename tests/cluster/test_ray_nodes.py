import lance
import numpy as np
import pyarrow as pa
from local_ray import (
    another_node,
    give_every_worker_shards,
    local_ray,
    merge_on_workers,
    run_out_of_patience,
    stored_rows,
)

import lance_cuvs
from samples import blobs


def test_a_build_on_s3_outlives_a_node_lost_in_each_stage(s3, monkeypatch):
    vectors, remote = blobs(4000, 32), {"storage_options": s3.options}
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)})
    dataset = lance.write_dataset(table, s3.uri("nodes/table"), max_rows_per_file=1500, **remote)
    options = {"index_type": "IVF_RQ", "num_partitions": 16, "backend": "cpu", **remote}
    merge_on_workers(monkeypatch)
    give_every_worker_shards(monkeypatch)
    pools = []

    def started(pool):
        """With a worker on every node that is left, so that each has work when one is lost."""
        pools.append(enter(pool))
        pings = [member.ping for member in pool.members]
        ray.wait(pings, num_returns=min(len(pings), 2 + len(kills)), timeout=60)
        pool._check_pings()
        return pool

    def progress(stage, done, total):
        if stage in kills:
            lost = kills.pop(stage)()
            run_out_of_patience(monkeypatch, lost.values())

    with local_ray() as ray, another_node(ray) as first, another_node(ray) as second:
        from lance_cuvs.build.ray.pool import ActorPool

        enter = ActorPool.__enter__
        monkeypatch.setattr(ActorPool, "__enter__", started)
        alone = lance_cuvs.build_segment(dataset, "vector", **options)
        kills = {"encode": first, "write": second}
        segment = lance_cuvs.build_segment(
            dataset, "vector", executor="ray", artifact_uri=s3.uri("nodes/shards"),
            progress=progress, **options,
        )  # fmt: skip
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))

    assert not kills and "Ray's workers merged the shards." in segment.report.notes
    assert [device.failure is None for device in segment.report.devices].count(True) == 3
    merging = pools[-1]
    assert [member.placed for member in merging.members if member.failure] == [True]
    assert sum("dropped out of the merge" in note for note in segment.report.notes) == 1
    assert stored_rows(dataset, segment, **remote) == stored_rows(dataset, alone, **remote)
    nearest = {"column": "vector", "q": vectors[:50], "k": 1, "nprobes": 16}
    found = dataset.to_table(["vector", "_distance"], nearest=nearest).sort_by("query_index")
    np.testing.assert_array_equal(np.stack(found["vector"].to_pylist()), vectors[:50])
