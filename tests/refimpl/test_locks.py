import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

from refimpl.locks import fork_safe_lock
from tests.forking import in_forked_child, needs_fork


def is_free_for_another_thread(lock):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lock.acquire, blocking=False).result()


@needs_fork
def test_a_lock_of_another_thread_is_free_in_the_child_and_still_held_in_the_parent():
    lock, taken, done = fork_safe_lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            done.wait()

    threading.Thread(target=hold).start()
    taken.wait()
    try:
        assert in_forked_child(lambda: lock.acquire(blocking=False)) is True
        assert not lock.acquire(blocking=False)
    finally:
        done.set()


@needs_fork
def test_the_thread_that_forks_keeps_its_lock():
    lock = fork_safe_lock()

    def child():
        before = is_free_for_another_thread(lock)
        lock.release()
        return before, is_free_for_another_thread(lock)

    with lock:
        assert in_forked_child(child) == (False, True)


def test_a_copy_of_a_held_lock_is_free():
    with (lock := fork_safe_lock()):
        assert is_free_for_another_thread(copy.deepcopy(lock))
        assert is_free_for_another_thread(pickle.loads(pickle.dumps(lock)))
