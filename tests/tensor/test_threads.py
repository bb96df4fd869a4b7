"""Why the pool of threads is not the standard library's. See also `test_good_guest.py`."""

import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from ckpttool._tensor.blocks.parallel import in_order


def job():
    time.sleep(0.002)


def with_our_pool():
    with closing(in_order([(1 << 20, job)] * 6)) as results:
        list(results)


def with_the_standard_pool():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: job(), range(6)))


def interrupted(work, moment):
    """Raise Ctrl-C as the n-th built-in call returns, which is where Python handles a signal."""
    calls, outcome = itertools.count(), ["finished"]

    def profile(_, event, __):
        if event == "c_return" and next(calls) == moment:
            outcome.append("stopped")
            raise KeyboardInterrupt

    def run():
        sys.setprofile(profile)
        with suppress(KeyboardInterrupt, RuntimeError):  # the latter from a half-restored lock
            work()
        sys.setprofile(None)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(3)
    return "hung" if thread.is_alive() else outcome[-1]


def first_outcome_but_stopping(work):
    outcomes = (interrupted(work, moment) for moment in itertools.count())
    return next(outcome for outcome in outcomes if outcome != "stopped")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finalizer
def test_ctrl_c_at_any_moment_stops_the_pool():
    assert first_outcome_but_stopping(with_our_pool) == "finished"


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its locks may have been mended")
def test_ctrl_c_can_hang_the_standard_pool():
    code = (
        f"import os, {__name__} as own; "
        "print(own.first_outcome_but_stopping(own.with_the_standard_pool), flush=True); os._exit(0)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "hung"
