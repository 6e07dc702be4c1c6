"""Which expert is in which slot of one layer.

Slots change hands on worker threads, which Ctrl-C never interrupts. A caller just adds a lease,
waits for a reply and removes the lease, so it can be stopped anywhere. Only where the system allows
no more threads does a caller do a worker's job.
"""

import os
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from ... import native
from ...format.parallel import start_thread
from .store import Read, SlotStore

# After queueing this long, a lease may skip the queue; see `Leases.grant`.
_QUEUE_PATIENCE_SECONDS = 5

Job = Callable[[], None]

_POLL_SECONDS = 0.1  # how soon a wait sees what sends no notice: a dead thread, Ctrl-C on Windows
_MAX_FINISHERS = 4  # threads that check and reorder; together they outrun any disk
CLOSED = "the expert cache is closed; make a new one"

_Reply = SimpleQueue[BaseException | None]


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

        Leases queue behind the oldest that does not fit, which would otherwise starve. Two kinds
        skip the queue, to avoid a deadlock. One is a nested lease, whose thread holds pins that
        the waiter may need. The other has queued for long while a lease older than the waiter
        still holds its pins, since that lease's thread may be waiting for it.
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
        """Note that `lease` waits. Return False if that would be a deadlock."""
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


class Workers:
    """Starts each job at once or not at all, so no job waits for another. Jobs must not raise."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every thread: a forked child inherits none."""
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._idle: deque[None] = deque()  # a token for each thread that is free for a job

    def try_start(self, job: Job) -> bool:
        """Return False if every thread is busy and the system allows no other."""
        try:
            self._idle.pop()
        except IndexError:
            if not start_thread(self._work):
                return False
        self._jobs.put(job)
        return True

    def stop(self) -> None:
        """End each thread once the jobs given so far have run. Later jobs may never run."""
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds the slots' memory
            self._idle.append(None)
        self.stop()  # for the next thread


class _Batch:
    """The reads for the slots that were claimed together."""

    def __init__(self, reads: list[Read]) -> None:
        self.waiting = deque(reads)
        self.arrived: SimpleQueue[Read] = SimpleQueue()
        self.turns = iter(range(len(reads)))  # taking one entitles a thread to wait for an arrival
        self.unfinished = Counter(read.expert for read in reads)
        self.errors: dict[int, BaseException] = {}

    def attempt(self, step: Callable[[Read], None], read: Read) -> bool:
        """Take a step unless the expert has failed already, and say whether it succeeded."""
        if read.expert in self.errors:
            return False
        try:
            step(read)
        except BaseException as error:
            self.errors.setdefault(read.expert, error)
            return False
        return True


class Slots:
    def __init__(self, layer: int, store: SlotStore, workers: Workers) -> None:
        self._layer, self.store, self._workers = layer, store, workers
        self._slot_of: OrderedDict[int, int] = OrderedDict()  # least recently used first
        self._loading: set[int] = set()  # those of `_slot_of` that are not whole yet
        self._closed = False
        self.leases = Leases(store.slots)
        self.hits = self.misses = self.evictions = self.bytes_read = 0
        self._make_locks()

    def hold(self, lease: Lease, ids: list[int]) -> list[int]:
        """Pin a lease's experts, wait until they are in slots, and return the slot of each id."""
        with self._lock:
            self.leases[lease] = None
            if len(self.leases) == 1:
                lease.granted = True
            else:
                self.leases.grant()
            if lease.granted and self._are_whole(lease.experts):
                return self._use(lease, ids)
        self._on_worker(partial(self._fill, lease))
        with self._lock:
            return self._use(lease, ids)

    def prefetch(self, experts: Collection[int]) -> None:
        """Start reading as many as there is room for, and return once their slots are claimed."""
        with self._lock:
            if self._are_whole(experts):
                self._touch(experts)
                return
        self._on_worker(partial(self._fill_ahead, experts))

    def notify(self) -> None:
        with self._lock:
            self._changed.notify_all()

    def close(self) -> None:
        """Refuse new reads, and wait for those under way."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._loading)

    def after_fork(self) -> None:
        """Forget all that belonged to the parent's other threads."""
        self._make_locks()
        while self._loading:
            self._slot_of.pop(self._loading.pop(), None)
        for lease in list(self.leases):
            if lease.thread is not threading.current_thread():
                del self.leases[lease]

    def _make_locks(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may end a lease on any thread
        self._changed = threading.Condition(self._lock)

    def _are_whole(self, experts: Collection[int]) -> bool:
        return all(map(self._slot_of.__contains__, experts)) and self._loading.isdisjoint(experts)

    def _touch(self, experts: Collection[int]) -> None:
        for expert in experts:
            if expert in self._slot_of:
                self._slot_of.move_to_end(expert)

    def _use(self, lease: Lease, ids: list[int]) -> list[int]:
        self._touch(lease.experts)
        self.hits += len(lease.experts) - lease.misses
        return list(map(self._slot_of.__getitem__, ids))

    def _on_worker(self, job: Callable[[_Reply], None]) -> None:
        reply: _Reply = SimpleQueue()
        if not self._workers.try_start(partial(job, reply)):
            job(reply)
        while not self._closed:  # once it is, the job may never run
            try:
                error = reply.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if error is None:
                return
            raise error
        raise ValueError(CLOSED)

    # The rest runs on workers.

    def _fill(self, lease: Lease, reply: _Reply) -> None:
        try:
            self._await_grant(lease)
            while batch := self._next_batch(lease):
                self._read_all(batch)
                with self._lock:
                    self._changed.wait_for(lambda: not batch.unfinished)
                if batch.errors:
                    raise batch.errors[min(batch.errors)]
        except BaseException as error:
            reply.put(error)
        else:
            reply.put(None)

    def _fill_ahead(self, experts: Collection[int], reply: _Reply) -> None:
        with self._lock:
            self._touch(experts)
            batch = None if self._closed else self._claim(experts)
        reply.put(None)
        if batch:
            self._read_all(batch)  # a failure is met again, and reported, by whoever needs it

    def _is_wanted(self, lease: Lease) -> bool:
        if self._closed:
            raise ValueError(CLOSED)
        return lease in self.leases

    def _await_grant(self, lease: Lease) -> None:
        if lease.granted:
            return
        with self._lock:
            try:
                self.leases.grant()
                while not lease.granted and self._is_wanted(lease):
                    if not WAITERS.join(lease, self.leases):
                        raise RuntimeError(
                            f"layer {self._layer} has {self.store.slots} slots, too few for "
                            f"{len(lease.experts)} experts beside the {len(self.leases.pinned())} "
                            "pinned by this thread or by threads that cannot go on; leave the "
                            "outer acquire first, or give the cache more slots"
                        )
                    self._changed.wait(_POLL_SECONDS)
                    self.leases.grant()
            finally:
                WAITERS.leave(lease)

    def _next_batch(self, lease: Lease) -> _Batch | None:
        """Claim slots for what a lease lacks, waiting for others' reads; None if it lacks none."""
        with self._lock:
            while self._is_wanted(lease) and not self._are_whole(lease.experts):
                if batch := self._claim(lease.experts):
                    lease.misses += len(batch.unfinished)
                    self.misses += len(batch.unfinished)
                    return batch
                self._changed.wait()
        return None

    def _claim(self, experts: Collection[int]) -> _Batch | None:
        """Assign absent experts to empty slots or, failing that, the least recently used."""
        slot_of = self._slot_of
        kept = self.leases.pinned().union(experts, self._loading)
        empty = sorted(set(range(self.store.slots)).difference(slot_of.values()), reverse=True)
        victims = [expert for expert in reversed(slot_of) if expert not in kept]
        reads = []
        for expert in experts:
            if expert not in slot_of and (empty or victims):
                self.evictions += not empty
                slot = empty.pop() if empty else slot_of.pop(victims.pop())
                self._loading.add(expert)  # first, in case another thread forks in between
                slot_of[expert] = slot
                reads += self.store.plan(expert, slot)
        return _Batch(reads) if reads else None

    def _read_all(self, batch: _Batch) -> None:
        # While reads remain, readers leave reordering to others: it would keep the disk waiting.
        readers = min(len(batch.waiting), self.store.readers)
        finishers = min(len(batch.waiting) - readers, native.usable_cores(), _MAX_FINISHERS)
        for job in [self._read_some] * (readers - 1) + [self._finish_some] * finishers:
            self._workers.try_start(partial(job, batch))  # this thread does what they leave
        self._read_some(batch)

    def _read_some(self, batch: _Batch) -> None:
        with suppress(IndexError):  # none is left
            while True:
                read = batch.waiting.popleft()
                batch.attempt(self.store.fetch, read)
                batch.arrived.put(read)
        self._finish_some(batch)

    def _finish_some(self, batch: _Batch) -> None:
        for _ in batch.turns:
            read = batch.arrived.get()
            succeeded = batch.attempt(self.store.finish, read)
            self._note_finished(batch, read.expert, read.size if succeeded else 0)

    def _note_finished(self, batch: _Batch, expert: int, bytes_read: int) -> None:
        with self._lock:
            self.bytes_read += bytes_read
            batch.unfinished[expert] -= 1
            if not batch.unfinished[expert]:
                del batch.unfinished[expert]
                if expert in batch.errors:
                    del self._slot_of[expert]
                self._loading.remove(expert)
                self._changed.notify_all()
