"""Saying what is going on, once work has taken long enough to wonder."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

QUIET_SECONDS = 5.0


@contextlib.contextmanager
def progress(name: str, steps: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with a description as each step begins."""
    done = threading.Event()
    layout = "{desc} (step {n}/{total}, {elapsed})"
    bar = tqdm(total=steps, bar_format=layout, delay=QUIET_SECONDS, leave=False, miniters=0)

    def tick() -> None:  # one step can take minutes
        while not done.wait(QUIET_SECONDS / 5):
            bar.update(0)

    def begin(description: str) -> None:
        bar.set_description_str(f"{name}: {description}", refresh=False)
        bar.update()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield begin
    finally:
        done.set()
        ticker.join()
        bar.close()
