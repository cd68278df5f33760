"""Doing something else while a runtime works."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial


def in_background[T](work: Callable[[], T]) -> Callable[[], T]:
    """Start work on a thread, and return a call that waits for its result or raises its error.

    Unlike an executor's, the thread is never joined unasked, so Ctrl-C does not wait for a runtime.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:  # noqa: BLE001 - raised again by whoever waits.
            errors.append(error)

    def wait() -> T:
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return wait


def one_ahead[S, T](work: Callable[[S], T], items: Iterable[S]) -> Iterator[tuple[S, T]]:
    """Yield each item with its result, in order, while work on the next goes on."""
    started = ((item, in_background(partial(work, item))) for item in items)
    current = next(started, None)
    while current is not None:
        (item, wait), current = current, next(started, None)
        yield item, wait()
