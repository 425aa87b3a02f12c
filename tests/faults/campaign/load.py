"""Client threads. Each repeats a call until it is answered, and logs what it was told."""

import collections
import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from reserver.errors import BadInput, Refused, Unavailable

THREADS, BATCH, OVERLOAD_THREADS = 20, 150, 320
PROJECT_WITH_QUOTA = "capped"


class Load:
    def __init__(self, client, seed, fleet_vcpus):
        self.log, self.errors = [], []
        self.running, self.closed = threading.Event(), False
        self._client, self._seed, self._keys = client, seed, itertools.count()
        # Instances average two VCPUs, so the fleet is full at about this many.
        self._crowd = fleet_vcpus // 2
        self._lock, self._live, self._busy = threading.Lock(), [], 0
        # With more in flight, a busy machine takes longer over one write than the short lease.
        self._batches = threading.Semaphore(3)
        self._counts = collections.Counter()
        for number in range(THREADS):
            threading.Thread(target=self._work, args=(number,), daemon=True).start()

    def counts(self):
        with self._lock:
            return self._counts.copy()

    def pause(self):
        with self._lock:
            self.running.clear()

    def is_idle(self):
        return not self._busy

    def set_quota(self, limits):
        self._insist(self._client.quota_set, PROJECT_WITH_QUOTA, limits)

    def overload(self):
        """Many more threads each boot twice, all at once. Returns once all have their answers."""

        def boot_twice(dice):
            self._boot(dice)
            self._boot(dice)

        seeds = [f"{self._seed}/overload/{next(self._keys)}" for _ in range(OVERLOAD_THREADS)]
        with ThreadPoolExecutor(OVERLOAD_THREADS) as pool:
            list(pool.map(boot_twice, map(random.Random, seeds)))

    def release_all(self, pool):
        live, self._live = self._live, []
        list(pool.map(self._release_one, live))

    def _work(self, number):
        dice = random.Random(f"{self._seed}/{number}")
        acts = {self._boot: 3, self._batch: 3, self._gang: 2, self._hold: 3}
        acts |= {self._move: 2, self._resize: 2, self._release: 1}
        acts |= {self._spot: 2, self._short: 1, self._book: 1, self._restart: 1}
        while self.running.wait() and not self.closed:
            with self._lock:
                if not self.running.is_set():
                    continue
                self._busy += 1
            try:
                crowded = len(self._live) > self._crowd * 0.8 and dice.random() < 0.5
                (self._release if crowded else dice.choices([*acts], [*acts.values()])[0])(dice)
            except Exception as error:
                self.errors.append(f"client: {error!r}")
            finally:
                with self._lock:
                    self._busy -= 1

    def _count(self, what):
        with self._lock:
            self._counts[what] += 1

    def _insist(self, call, *arguments, **options):
        while True:
            try:
                return call(*arguments, **options)
            except Unavailable:
                if self.closed:
                    raise
                self._count("repeats after an error")
                time.sleep(0.3)

    def _request(self, dice, commit=True, **fields):
        vcpus = dice.randint(1, 3)
        request = {"resources": {"VCPU": vcpus, "MEMORY_MB": 512}}
        if dice.random() < 0.15:
            request["project"] = PROJECT_WITH_QUOTA
        elif dice.random() < 0.15:
            request["group"] = {"name": f"apart{dice.randrange(4)}", "policy": "anti-affinity"}
        return self._sent(request | fields, commit)

    def _sent(self, request, commit=True):
        request["key"] = f"k{next(self._keys)}"
        self.log.append(
            {"event": "sent", "key": request["key"], "request": request, "commit": commit}
        )
        self._count("requests")
        return request

    def _told(self, reservation, keep=False):
        instances = [each.id for each in reservation.instances]
        fields = {name: getattr(reservation, name) for name in ("id", "key", "state", "cause")}
        self.log.append({"event": "told", "instances": instances, **fields})
        if keep and reservation.state == "committed":
            with self._lock:
                self._live += instances
                self._counts["commits"] += 1
        return reservation

    def _boot(self, dice, **fields):
        request = self._request(dice, **fields)
        if dice.random() < 0.3:  # acknowledged first, and asked about later under the same key
            self._told(self._insist(self._client.boot, request, wait=False))
        self._told(self._insist(self._client.boot, request), keep=True)

    def _gang(self, dice):
        count = dice.randint(2, 6)
        self._boot(dice, count=count, min_count=dice.choice([count, count, 2]))

    def _batch(self, dice):
        if not self._batches.acquire(blocking=False):
            return
        try:
            requests = [self._request(dice) for _ in range(BATCH)]
            for each in self._insist(self._client.boot_many, requests):
                self._told(each, keep=True)
        finally:
            self._batches.release()

    def _hold(self, dice):
        end = dice.choice([self._client.commit, self._client.commit, self._client.cancel, None])
        fields = {"ttl": dice.choice([0.5, 1, 2]), "count": dice.choice([1, 1, 3])}
        request = self._request(dice, commit=end == self._client.commit, **fields)
        held = self._told(self._insist(self._client.reserve, request))
        if dice.random() < 0.4:
            self._told(self._insist(self._client.confirm, held.id))
        if end:
            time.sleep(dice.random() / 2)  # so that some race their deadline
            self._told(self._insist(end, held.id), keep=True)

    def _spot(self, dice):
        at_end = dice.choice(["keep", "release"])
        self._boot(dice, count=dice.randint(1, 6), min_count=1, preemptible=True, at_end=at_end)

    def _short(self, dice):
        self._boot(dice, lifetime=dice.choice([1, 3]), at_end=dice.choice(["keep", "release"]))

    def _book(self, dice):
        """It boots into some of the slots, and then lets the booking end or cancels it."""
        name, slots = f"b{next(self._keys)}", dice.randint(1, 4)
        size = {"VCPU": dice.randint(1, 3), "MEMORY_MB": 512}
        request = {"resources": size, "count": slots, "at_end": dice.choice(["keep", "release"])}
        when = {"start": dice.choice(["now", "+1s"]), "duration": dice.choice([3, 5])}
        try:
            booking = self._insist(self._client.booking_create, name, request, **when)
        except BadInput:  # An earlier try was stored, for an earlier window.
            booking = self._insist(self._client.booking_show, name)
        self._count("bookings refused" if booking.state == "refused" else "bookings")
        if booking.state == "refused":
            return
        self.log.append({"event": "booked", "name": name, "slots": slots})
        time.sleep(1 if when["start"] != "now" else 0)
        boot = self._sent({"booking": name, "count": dice.randint(1, slots)})
        with contextlib.suppress(BadInput):  # the booking is over
            self._told(self._insist(self._client.boot, boot), keep=True)
        if dice.random() < 0.3:
            self.log.append({"event": "cancelled", "name": name})
            self._insist(self._client.booking_cancel, name)

    def _restart(self, dice):
        if evicted := self._insist(self._client.instance_list, state="evicted"):
            self._count("restarts")
            with contextlib.suppress(Refused):  # there is no room, or it has been released
                self._insist(self._client.instance_start, dice.choice(evicted).id, wait=False)

    def _pick(self, dice, take=False):
        with self._lock:
            if not self._live:
                return None
            index = dice.randrange(len(self._live))
            return self._live.pop(index) if take else self._live[index]

    def _release(self, dice):
        for _ in range(15):
            if self.running.is_set() and (id := self._pick(dice, take=True)):
                self._release_one(id)

    def _release_one(self, id):
        self._insist(self._client.instance_release, id, wait=False)
        self.log.append({"event": "released", "id": id})
        self._count("releases")

    def _move(self, dice):
        if id := self._pick(dice):
            self._count("moves")
            for each in self._insist(self._client.instance_move, id, wait=False).reservations:
                self.log.append({"event": "told", "id": each, "key": None, "state": None})

    def _resize(self, dice):
        if id := self._pick(dice):
            self._count("resizes")
            size = {"VCPU": dice.randint(1, 4)}
            with contextlib.suppress(Refused):  # it is moving, evicted or released
                self._told(self._insist(self._client.instance_resize, id, size))
