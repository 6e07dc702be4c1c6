"""Claims on a layer's slots, and telling whether waiting for one could ever end."""

import os
import threading
import time
from collections.abc import Collection, Iterable

# How long a lease queues behind a waiter before that is suspected of waiting, in turn, for it.
_QUEUE_PATIENCE_SECONDS = 5


class _ThreadsLeases(threading.local):
    def __init__(self) -> None:
        self.made: list[tuple[Lease, Leases]] = []  # in any layer of any cache


_this_thread = _ThreadsLeases()


class Lease:
    """One thread's claim on some experts. It pins them from when it is granted until it ends."""

    __slots__ = ("asked_at", "experts", "granted", "is_nested", "misses", "thread")

    def __init__(self, experts: Collection[int], layer: "Leases") -> None:
        self.experts = experts
        self.thread = threading.current_thread()
        self.asked_at = time.monotonic()
        self.granted = False
        self.misses = 0
        held = [(lease, among) for lease, among in _this_thread.made if lease in among]
        self.is_nested = bool(held)  # its thread pins other experts already
        _this_thread.made = [*held, (self, layer)]


class Leases(dict[Lease, None]):
    """The leases of a layer, oldest first.

    A lease ends by one `pop`, which needs no lock and which Ctrl-C cannot leave half done. There
    are no pin counts to fall out of step: what is pinned is worked out when it is needed.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots

    def pinned(self) -> set[int]:
        return _experts_of(lease for lease in list(self) if lease.granted)

    def grant(self) -> None:
        """Grant the leases whose turn it is, if they fit. The caller holds the layer's lock.

        Later leases queue behind the oldest that does not fit, or they could keep it out for ever.
        A nested lease goes ahead, since the waiter may need the pins that its thread holds. So does
        one that has queued long while a lease from before the waiter lasts: that one's thread may
        be waiting for it, and the waiter cannot count on its turn until that one ends.
        """
        pinned, now = self.pinned(), time.monotonic()
        has_waiter = has_older_pin = False
        for lease in list(self):
            is_overdue = has_older_pin and now - lease.asked_at > _QUEUE_PATIENCE_SECONDS
            if not lease.granted and (not has_waiter or lease.is_nested or is_overdue):
                together = pinned.union(lease.experts)
                if len(together) <= self._slots:
                    lease.granted, pinned = True, together
            has_waiter |= not lease.granted
            has_older_pin |= not has_waiter

    def fits_beside(self, lease: Lease, threads: Collection[threading.Thread]) -> bool:
        """Whether `lease` would fit if only `threads`, and those that have ended, kept theirs."""
        kept = (
            other
            for other in list(self)
            if other.granted and (other.thread in threads or not other.thread.is_alive())
        )
        return len(_experts_of([lease, *kept])) <= self._slots


class _Waiters:
    """Every lease that waits, in any layer of any cache: a deadlock can span them."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Lease, Leases] = {}

    def join(self, lease: Lease, layer: Leases) -> bool:
        """Note that `lease` waits, unless no order of other threads' ending would let it in."""
        with self._lock:
            self._waiting[lease] = layer
            stuck = {w: among for w, among in self._waiting.items() if w in among and not w.granted}
            while lease in stuck:
                threads = {waiter.thread for waiter in stuck}
                freed = [w for w, among in stuck.items() if among.fits_beside(w, threads)]
                if not freed:
                    del self._waiting[lease]  # at once, so that only one of a circle gives up
                    return False
                for waiter in freed:
                    del stuck[waiter]
            return True

    def leave(self, lease: Lease) -> None:
        with self._lock:
            self._waiting.pop(lease, None)


WAITERS = _Waiters()


def _experts_of(leases: Iterable[Lease]) -> set[int]:
    return {expert for lease in leases for expert in lease.experts}
