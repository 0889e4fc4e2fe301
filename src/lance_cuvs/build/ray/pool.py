"""The driver's pool of Ray actors: calling them, and never waiting for one without end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import ray

from lance_cuvs.build.encode.plan import SHARDS_IN_FLIGHT
from lance_cuvs.build.encode.shards import DEVICE_FAULTS, Shard
from lance_cuvs.build.ray.worker import Reply, ShardActor, Slot
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io import storage
from lance_cuvs.runtime import settings
from lance_cuvs.runtime.errors import DeviceError, LanceCuvsError
from lance_cuvs.runtime.report import Report
from lance_cuvs.runtime.wording import counted

MAX_RESTARTS = 3
WAIT_SETTING = "LANCE_CUVS_RAY_WAIT_SECONDS"
_PING_SECONDS = 0.5
_STOP_SECONDS = 5.0


def wait_seconds() -> int:
    return settings.count(WAIT_SETTING) or 120


@dataclass(eq=False)
class Member:
    """One actor, as the driver knows it."""

    actor: Any
    slot: Slot
    ping: ray.ObjectRef
    pinged_at: float = field(default_factory=time.monotonic)
    placed: bool = False
    where: Report | None = None
    restarted: bool = False
    failure: LanceCuvsError | None = None
    shards: dict[int, Shard] = field(default_factory=dict)
    """The shards that the actor was given and has not yet written, by index."""
    rows: int = 0
    bytes_uploaded: int = 0
    seconds: float = 0.0


class ActorPool:
    """A pool of Ray actors. Leaving its `with` block ends them all, whatever they are doing."""

    def __init__(
        self, resources: Resources, slots: Sequence[Slot], on_place: Callable[[Report], object]
    ) -> None:
        self.members: list[Member] = []
        self._resources, self._slots, self._on_place = resources, slots, on_place
        self._calls: dict[ray.ObjectRef, Member] = {}
        self._started = self._checked_at = time.monotonic()

    def __enter__(self) -> Self:
        shared = {name: os.environ[name] for name in os.environ if name.startswith("LANCE_CUVS_")}
        # Retries end with the restarts. One thread more than the shards keeps `ping` answering.
        actors = ray.remote(
            max_restarts=MAX_RESTARTS, max_task_retries=-1, max_concurrency=SHARDS_IN_FLIGHT + 1
        )(ShardActor)
        try:
            for slot in self._slots:
                placed = actors.options(num_gpus=slot.gpus, num_cpus=slot.cpus)
                actor = placed.remote(self._resources, slot, shared)
                self.members.append(Member(actor, slot, actor.ping.remote()))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for member in self.members:
            self._end(member)
        if self._calls:  # so that no shard is written after the build has ended
            ray.wait(list(self._calls), num_returns=len(self._calls), timeout=_STOP_SECONDS)

    @property
    def working(self) -> list[Member]:
        return [member for member in self.members if member.failure is None]

    def call(self, member: Member, method: str, *arguments: object) -> None:
        self._calls[getattr(member.actor, method).remote(*arguments)] = member

    def answer(self) -> tuple[Member, Any] | None:
        """Return the next member to answer and its result, or None if none answers soon.

        Raises once every member has failed.
        """
        if time.monotonic() - self._checked_at > _PING_SECONDS:
            self._check_pings()
        if not self._calls:
            time.sleep(_PING_SECONDS)
            return None
        for call in ray.wait(list(self._calls), timeout=_PING_SECONDS)[0]:
            member = self._calls.pop(call)
            reply = _reply_to(call)
            member.restarted |= reply.restarted
            member.seconds = time.monotonic() - self._started
            if reply.where is not None and reply.where != member.where:
                member.where = reply.where
                self._on_place(reply.where)
            if reply.error is None:
                member.placed = True
                return member, reply.value
            if not isinstance(reply.error, DEVICE_FAULTS):
                raise reply.error
            self._drop(member, reply.error)
        return None

    def _check_pings(self) -> None:
        """Drop actors that stay silent too long. Ray queues calls while it has no room for one."""
        now = self._checked_at = time.monotonic()
        pings, patience = [member.ping for member in self.working], wait_seconds()
        answered = set(ray.wait(pings, num_returns=len(pings), timeout=0)[0])
        for member in self.working:
            if member.ping in answered:
                member.placed = True
                member.ping, member.pinged_at = member.actor.ping.remote(), now
            elif now - member.pinged_at > patience:
                if member.placed:
                    self._drop(member, _silence(patience))
                # Beside working members, one that has no room yet may still join later.
                elif not any(other.placed for other in self.working):
                    self._drop(member, _no_room(member.slot, patience))

    def _end(self, member: Member) -> None:
        # Cancelled first, or Ray would print that it is about to retry them.
        for call in [member.ping, *(call for call in self._calls if self._calls[call] is member)]:
            ray.cancel(call, recursive=False)
        ray.kill(member.actor)

    def _drop(self, member: Member, error: LanceCuvsError) -> None:
        member.failure = error
        self._end(member)
        self._calls = {call: owner for call, owner in self._calls.items() if owner is not member}
        if not self.working:
            raise next((each.failure or error for each in self.members if each.placed), error)


def _reply_to(call: ray.ObjectRef) -> Reply:
    try:
        return ray.get(call)
    except ray.exceptions.RayError as error:
        failure = DeviceError(
            "A Ray worker failed; check that every node has this release of lance-cuvs and "
            f"enough memory, then repeat the call to resume. {storage.redacted(str(error), None)}"
        )
        return Reply(where=None, restarted=False, error=failure)


def _silence(patience: int) -> DeviceError:
    return DeviceError(
        f"A Ray worker did not answer for {patience} s, and Ray did not replace it; see `ray "
        f"status`, or raise {WAIT_SETTING}, then repeat the call to resume."
    )


def _no_room(slot: Slot, patience: int) -> DeviceError:
    needed = "a free GPU" if slot.gpus else counted(slot.cpus, "free CPU")
    return DeviceError(
        f"Ray started no worker in {patience} s: each needs {needed}. Free some (see `ray "
        f"status`), or raise {WAIT_SETTING} to wait longer."
    )
