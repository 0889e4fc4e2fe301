"""Which GPUs a worker may see. Ray only counts them, so none is needed."""

import os

from local_ray import local_ray

from lance_cuvs.build.resources import Resources


def test_a_worker_sees_only_its_own_gpu_even_where_ray_hides_none():
    settings = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "5,7"}
    with local_ray(num_gpus=2, **settings) as ray:
        from lance_cuvs.build.ray.worker import ShardActor, Slot

        resources = Resources.parse("auto", None, None, None, None, "auto", "local", None)
        actors = [
            ray.remote(ShardActor)
            .options(num_cpus=0, num_gpus=gpus)
            .remote(resources, Slot(gpus), {})
            for gpus in (1, 1, 0)
        ]
        visible = [
            actor.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"])
            for actor in actors
        ]
        assert sorted(ray.get(visible)) == ["", "5", "7"]
