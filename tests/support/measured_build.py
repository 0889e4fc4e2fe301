"""One build in a process of its own. Prints by how many bytes the process and the GPU grew."""

import json
import os
import sys
import time
import warnings

from benchmarks.run import peak_memory

import lance_cuvs
from lance_cuvs.runtime.threads import MAX_THREADS, each_block

warnings.simplefilter("ignore")
uri, warm_up, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
# Allocators keep memory for each thread, so take the worst case: a large host, long at work.
os.sched_getaffinity = lambda _: set(range(MAX_THREADS))
with each_block(time.sleep, [0.05] * MAX_THREADS) as slept:
    list(slept)
# A limit covers the job, and not the libraries, the kernels or the CUDA context.
lance_cuvs.build_segment(warm_up, "vector", **options | {"num_partitions": 4}).discard()
figures = {}
with peak_memory(figures, on_gpu=options["backend"] != "cpu"):
    segment = lance_cuvs.build_segment(uri, "vector", **options)
segment.discard()
host, gpu = (int(figures.get(name, 0) * 2**30) for name in ("host_growth_gib", "gpu_gib"))
print(json.dumps({"host": host, "gpu": gpu, "rows": segment.report.rows_indexed}))
