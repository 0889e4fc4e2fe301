import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext

import pytest

from lance_cuvs.runtime.lanes import Lanes


def test_a_lane_opens_its_resource_at_its_first_task_and_closes_it_on_its_own_thread():
    events, together = [], threading.Barrier(2)

    @contextmanager
    def resource():
        events.append(("open", threading.get_ident()))
        yield threading.get_ident()
        events.append(("close", threading.get_ident()))

    def task(owner):
        together.wait(10)
        return owner, threading.get_ident()

    with Lanes(5, resource) as lanes:
        assert not events
        owners = lanes.run_all([task, task])
    assert len(set(owners)) == 2 and all(owner == runner for owner, runner in owners)
    assert sorted(events) == sorted((kind, at) for kind in ("open", "close") for at, _ in owners)


def test_results_keep_their_order_and_only_a_few_tasks_run_ahead():
    second_is_done, drawn = threading.Event(), []

    def task(item, _):
        assert item or second_is_done.wait(10)
        if item == 1:
            second_is_done.set()
        return item

    with Lanes(2, nullcontext) as lanes:
        results = lanes.map(task, (drawn.append(item) or item for item in range(100)))
        assert next(results) == 0 and len(drawn) < 20
        assert list(results) == list(range(1, 100))


def test_the_first_failure_is_that_of_all_tasks_that_had_not_started():
    queued, ran = threading.Event(), []
    with Lanes(1, nullcontext) as lanes:
        outcomes = [lanes.submit(lambda _: queued.wait(10) / 0), lanes.submit(ran.append)]
        queued.set()
        assert isinstance(outcomes[0].exception(), ZeroDivisionError)
        assert outcomes[1].exception() is outcomes[0].exception()
        with pytest.raises(ZeroDivisionError):
            lanes.submit(ran.append)
    assert not ran


def test_a_resource_that_does_not_open_fails_the_task():
    with Lanes(2, lambda: {}["no memory"]) as lanes, pytest.raises(KeyError, match="no memory"):
        lanes.run_all([print])


def test_stopping_cancels_the_waiting_and_leaving_waits_for_the_running():
    started, stopped = threading.Event(), threading.Event()
    with Lanes(1, nullcontext) as lanes:
        running = lanes.submit(lambda _: (started.set(), stopped.wait(10))[1])
        waiting = lanes.submit(print)
        started.wait(10)
        lanes.stop()
        stopped.set()
    assert running.result(0) is True and isinstance(waiting.exception(0), CancelledError)


def test_a_failure_to_close_a_resource_is_raised_unless_it_would_hide_another():
    @contextmanager
    def resource():
        yield 1
        raise OSError("cannot free")

    with pytest.raises(OSError, match="cannot free"), Lanes(2, resource) as lanes:
        assert lanes.run_all([str]) == ["1"]
    with pytest.raises(ZeroDivisionError), Lanes(2, resource) as lanes:
        lanes.run_all([lambda one: one / 0])
