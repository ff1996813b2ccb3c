"""An actor's only input."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import trio

from meshfleet.model.records import now

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A bounded queue with one reader."""

    def __init__(self, capacity: int = 1) -> None:
        self._sender, self._receiver = trio.open_memory_channel[T](capacity)

    def offer(self, message: T) -> bool:
        """Deliver without blocking. False means that the mailbox is full."""
        try:
            self._sender.send_nowait(message)
        except trio.WouldBlock:
            return False
        return True

    async def send(self, message: T) -> None:
        """Deliver, and block only while the mailbox is full. If cancelled, nothing was delivered."""
        if not self.offer(message):
            await self._sender.send(message)

    async def receive(self) -> T:
        return await self._receiver.receive()

    async def wait(self, *, until: int) -> None:
        """Drop the next message, or return at a stored time, in epoch milliseconds.

        It may return early, because Trio's clock stands still while the machine sleeps.
        """
        with trio.move_on_after(min(max(0, until - now()) / 1000, 60)):
            await self._receiver.receive()

    async def receive_all(self) -> list[T]:
        """Wait for one message, and take along all that are behind it. If cancelled, none is lost."""
        return [await self._receiver.receive(), *self.drain()]

    def drain(self) -> list[T]:
        """Take what is there, without waiting."""
        waiting = self._receiver.statistics().current_buffer_used
        return [self._receiver.receive_nowait() for _ in range(waiting)]


# Holds "something changed; look again". One such message is as good as many, so a full one drops the rest.
Wakeups = Mailbox[None]


class Switchboard:
    """Wakes the mailboxes that listen to a topic. Announcing never blocks, whatever a listener does."""

    def __init__(self) -> None:
        self._listeners: dict[Hashable, set[Wakeups]] = {}

    @contextlib.contextmanager
    def listen(self, *topics: Hashable, mailbox: Wakeups | None = None) -> Iterator[Wakeups]:
        mailbox = mailbox or Wakeups()
        for topic in topics:
            self._listeners.setdefault(topic, set()).add(mailbox)
        try:
            yield mailbox
        finally:
            for topic in set(topics):
                self._listeners[topic].remove(mailbox)
                if not self._listeners[topic]:
                    del self._listeners[topic]

    def announce(self, topic: Hashable) -> None:
        for mailbox in self._listeners.get(topic, ()):
            mailbox.offer(None)
