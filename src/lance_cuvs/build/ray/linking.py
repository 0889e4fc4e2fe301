"""Building a segment's graphs on Ray: actors read the codes, and the driver writes the graphs."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass

import ray

from lance_cuvs.build.link.local import Graphs, OnRows
from lance_cuvs.build.link.partitions import LinkingJob
from lance_cuvs.build.ray.pool import ActorPool, Member
from lance_cuvs.build.ray.worker import JobHandle
from lance_cuvs.graph.levels import Graph
from lance_cuvs.runtime.report import Report


@dataclass
class RayLinking:
    pool: ActorPool
    report: Callable[[], Report]

    def graphs(self, job: LinkingJob, on_rows: OnRows) -> Graphs:
        """Yield the graphs in order. No actor gets far ahead, as we hold what comes early."""
        count, rows = len(job.sizes), 0
        done, given = dict[int, Graph](), dict[Member, int]()
        with self.pool as pool:
            handle = JobHandle(ray.put(pickle.dumps(job)), int(job.sizes.max()))
            for wanted in range(count):
                while wanted not in done:
                    given = {each: at for each, at in given.items() if each.failure is None}
                    near = range(wanted, min(wanted + 2 * len(pool.working), count))
                    waiting = (at for at in near if at not in done and at not in given.values())
                    idle = [each for each in pool.working if each.placed and each not in given]
                    for member, partition in zip(idle, waiting, strict=False):
                        given[member] = partition
                        pool.call(member, "link", handle, partition)
                    if answer := pool.answer():
                        member, graph = answer
                        done[given.pop(member)] = graph
                        member.rows += graph.rows
                        on_rows(rows := rows + graph.rows)
                yield done.pop(wanted)
