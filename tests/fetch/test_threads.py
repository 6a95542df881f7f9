"""All readers in a process share one pool of waiting threads and one limit on busy ones."""

import multiprocessing
import threading

import pytest

from forebay._machine import usable_cpus
from forebay.fetch.access import Access
from forebay.fetch.client import Session
from forebay.fetch.threads import THREADS, in_order, waiting, working

PATIENCE_S = 60


def nested_sum(count):
    def inner(outer):
        return sum(Access(Session()).each(lambda number: outer + number, range(3)))

    return sum(Access(Session()).each(inner, range(count)))


def test_nested_calls_end_though_the_outer_ones_fill_the_pool():
    count = 3 * THREADS
    assert nested_sum(count) == 3 * sum(range(count)) + 3 * count


def test_separate_readers_share_the_turns_on_the_cpus():
    entered = threading.Semaphore(0)
    leave = threading.Event()

    def work():
        with working():
            entered.release()
            leave.wait(PATIENCE_S)

    threads = [threading.Thread(target=work) for _ in range(usable_cpus() + 1)]
    for thread in threads:
        thread.start()
    try:
        assert all(entered.acquire(timeout=PATIENCE_S) for _ in range(usable_cpus()))
        assert not entered.acquire(timeout=0.1)
    finally:
        leave.set()
    assert entered.acquire(timeout=PATIENCE_S)


def test_calls_that_wait_run_at_once():
    access = Access(Session())
    everyone = threading.Barrier(THREADS // 2, timeout=PATIENCE_S)

    def meet(number):
        with waiting():
            everyone.wait()
        return number

    assert list(access.each(meet, range(THREADS // 2))) == list(range(THREADS // 2))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_has_its_own_threads_and_turns():
    entered = threading.Semaphore(0)
    leave = threading.Event()

    def work():
        with working():
            entered.release()
            leave.wait(PATIENCE_S)

    for _ in range(usable_cpus()):
        threading.Thread(target=work).start()
    try:
        assert all(entered.acquire(timeout=PATIENCE_S) for _ in range(usable_cpus()))
        with multiprocessing.get_context("fork").Pool(1) as forks:
            assert forks.apply_async(nested_sum, [2]).get(PATIENCE_S) == 9
    finally:
        leave.set()


def test_a_peek_makes_one_call():
    made = []
    results = in_order((lambda n=n: made.append(n) for n in range(9)), 2, gradually=True)
    next(results)
    results.close()
    assert made == [0]
