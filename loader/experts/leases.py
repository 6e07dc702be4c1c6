"""Claims on a layer's slots, and telling whether waiting for one could ever end."""

import os
import threading
from collections.abc import Collection, Iterable


class Lease:
    """One thread's claim on some experts. It pins them from when it is granted until it ends."""

    __slots__ = ("experts", "granted", "misses", "thread")

    def __init__(self, experts: Collection[int]) -> None:
        self.experts = experts
        self.thread = threading.current_thread()
        self.granted = False
        self.misses = 0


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
        """Grant every lease that fits, oldest first. The caller holds the layer's lock."""
        pinned = self.pinned()
        for lease in list(self):
            if not lease.granted and len(together := pinned.union(lease.experts)) <= self._slots:
                lease.granted, pinned = True, together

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
