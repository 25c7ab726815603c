"""Running a function in a forked child, which must not hang."""

import multiprocessing
import warnings

import pytest

needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork"
)


def in_forked_child(function, seconds=60):
    """What `function()` returns there, or the exception that it raises."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=main)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        child.start()
    sender.close()
    try:
        assert receiver.poll(seconds), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()
