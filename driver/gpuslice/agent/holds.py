"""Keeps a slice's processes from using the GPU for a while, and notes when they last did."""

import time
from collections.abc import Callable

from gpuslice.agent.pages import Page, Word

# A shim that has written nothing of its calls for this long after joining is from before suspension.
_FIRST_WORD_SECONDS = 2.0


class Holds:
    """Holds one slice's calls, for its own suspension or while its GPU has no memory to spare.

    A shim from before suspension holds no call, so it is only told to ask for memory again later.
    """

    def __init__(self, notify: Callable[[], None], publish: Callable[[], None]) -> None:
        self.suspended = False
        self.paused = False  # Another slice is being restored into the last of the GPU's memory.
        self.lent = False  # The driver's round trip is using memory that this slice has not asked for.
        self.deferred: dict[Page, float] = {}  # Since when each process has been told to ask again.
        self._word = 0
        self._pages: dict[Page, float] = {}  # When each was made.
        self._active_at = self.running_since = time.monotonic()
        self._notify = notify
        self._publish = publish
        self._told = False

    def join(self, page: Page) -> None:
        self._pages[page] = time.monotonic()
        page.words[Word.HOLD] = self._word

    def leave(self, page: Page) -> None:
        self.note_active(page.words[Word.LAST_CALL] / 1e9)
        del self._pages[page]
        if self.deferred.pop(page, None) or self._told:
            self._told = False
            self._notify()

    def set(
        self, suspended: bool | None = None, paused: bool | None = None, lent: bool | None = None
    ) -> None:
        """Changes the reasons that are given, and tells every process."""
        self.suspended = self.suspended if suspended is None else suspended
        self.paused = self.paused if paused is None else paused
        self.lent = self.lent if lent is None else lent
        self._publish()
        if not (self.suspended or self.paused or self.lent):
            self.deferred.clear()
        if bool(self._word) != (self.suspended or self.paused):
            self._word = 0 if self._word else time.monotonic_ns() // 1000 % (1 << 30) + 1
            for page in self._pages:
                page.set_hold(self._word)
        self._told = False

    def defers(self, page: Page) -> bool:
        """Says whether a process must wait for more memory.

        A call that was under way before a suspension is not made to: it could not end, and so not be copied.
        """
        return self.paused or self.lent or (self.suspended and not page.words[Word.LAST_CALL])

    def defer(self, page: Page) -> bool:
        """Returns whether a process that asks for more memory must wait, and if so notes that it does."""
        if (must_wait := self.defers(page)) and page not in self.deferred:
            self.deferred[page] = time.monotonic()
            self._notify()
        return must_wait

    def rang(self) -> None:
        if self.suspended and not self._told and self.waiting_since is not None:
            self._told = True
            self._notify()

    def note_resumed(self) -> None:
        self._active_at = self.running_since = time.monotonic()

    def note_active(self, at: float) -> None:
        self._active_at = max(self._active_at, min(at, time.monotonic()))

    @property
    def active_at(self) -> float:
        for page in self._pages:
            self.note_active(page.words[Word.LAST_CALL] / 1e9)
        return self._active_at

    @property
    def waiting_since(self) -> float | None:
        calls = (since / 1e9 for page in self._pages if (since := page.words[Word.WAITING_SINCE]))
        return min((*calls, *self.deferred.values()), default=None)

    @property
    def acknowledged(self) -> bool:
        """Says whether every shim that can hold calls does."""
        return all(page.words[Word.HELD] == self._word for page in self._pages if not self.is_old(page))

    def is_old(self, page: Page) -> bool:
        return not page.words[Word.LAST_CALL] and time.monotonic() - self._pages[page] > _FIRST_WORD_SECONDS
