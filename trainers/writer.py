"""The process that starts a job does all its writing, in one thread behind the work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lockstep.trainers.display import Display
from lockstep.trainers.events import Event
from lockstep.trainers.signals import Signals
from lockstep.trainers.storage import Folder


class Writer:
    """The `Link` in that process. This one writes nothing; subclasses do, in order."""

    restart_point = ""
    """For a message: where a job goes on after its workers are lost."""
    method = ""
    """For a message: how its workers work together."""
    directory: Folder | None = None
    """That of the run or the sweep, if the job saves checkpoints. Such a job can be stopped, and go on elsewhere."""

    def __init__(self, display: Display, signals: Signals | None = None) -> None:
        self.display, self.signals = display, signals
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lockstep-writer")
        self._saving: Future[None] | None = None
        self._failure: BaseException | None = None

    def send(self, event: Event) -> None:
        self.check()

    def announce(self, line: str) -> None:
        """Say what holds the job up."""
        self.display.say(line)

    @property
    def has_work(self) -> bool:
        """Whether a job that was stopped, to change its workers, has anything left for the new ones."""
        return True

    def wait_until_saved(self) -> None:
        if self._saving:
            self._saving.result()
        self.check()

    def stop_requested(self) -> bool:
        return self.signals is not None and self.signals.received is not None

    def answer(self) -> list[int]:
        raise NotImplementedError

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def when_saved(self, callback: Callable[[], None]) -> None:
        """Call back, from the writing thread, once all that was sent so far is written."""
        self._submit(callback)

    def drain(self) -> None:
        """Wait until all that was sent so far is written, or has failed."""
        self._submit(lambda: None).result()

    def check(self) -> None:
        """Raise if a write has failed."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Finish writing."""
        self._thread.shutdown()
        self.check()

    def _submit(self, write: Callable[..., object], *args: Any) -> Future[None]:
        def guarded() -> None:
            try:
                if not self._failure:
                    write(*args)
            except Exception as error:
                self._failure = error

        return self._thread.submit(guarded)
