"""One build in a process of its own. Prints by how many bytes the process and the GPU grew."""

import json
import sys
import warnings

from benchmarks.run import peak_memory

import lance_cuvs

warnings.simplefilter("ignore")
uri, warm_up, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
# A limit covers the job, and not the libraries, the kernels or the CUDA context.
lance_cuvs.build_segment(warm_up, "vector", **options | {"num_partitions": 4}).discard()
figures = {}
with peak_memory(figures, on_gpu=options["backend"] != "cpu"):
    segment = lance_cuvs.build_segment(uri, "vector", **options)
segment.discard()
host, gpu = (int(figures.get(name, 0) * 2**30) for name in ("host_growth_gib", "gpu_gib"))
print(json.dumps({"host": host, "gpu": gpu, "rows": segment.report.rows_indexed}))
