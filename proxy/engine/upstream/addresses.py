"""An upstream's addresses: which there are, which are in use, and which to take next."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Generic

from proxy.engine.upstream.choice import Choice
from proxy.engine.upstream.names import Name, Resolver
from proxy.engine.upstream.probes import keep_probing, pause
from proxy.engine.upstream.replica import E, Place, Replica
from proxy.engine.watching import Watcher
from proxy.policy.outcome import Fault
from proxy.policy.settings import Url

log = logging.getLogger("proxy.engine.upstream")

# Gives None for a URL that is dialled as it stands: a number, a socket, or a name behind a proxy.
ResolverFor = Callable[[Url], Resolver | None]


class Addresses(Generic[E]):
    def __init__(
        self,
        name: str,
        urls: Sequence[Url],
        endpoint_for: Callable[[Url, Place], E],
        random: Random,
        resolver_for: ResolverFor = lambda _: None,
    ) -> None:
        self.name = name
        self.replicas: list[Replica[E]] = []
        self.sole: Replica[E] | None = None  # set while there is nothing to choose or wait for
        self.down_since: float | None = None  # set while no address can be reached
        self.names: dict[Url, Name] = {}
        self.endpoint_for = endpoint_for
        self.resolver_for = resolver_for
        self.random = random
        self._loop = asyncio.get_running_loop()
        self._choice = Choice(random)
        self._in_use: list[Replica[E]] = []
        self._awaiting_trial: list[Replica[E]] = []
        self._probers: dict[Replica[E], asyncio.Task[None]] = {}
        self._watchers: dict[Watcher, None] = {}  # an ordered set, each told once
        self._retired = False
        for url in dict.fromkeys(urls):
            if (resolver := resolver_for(url)) is not None:
                self.names[url] = Name(resolver, partial(self._looked_up, url))
            known = resolver.places if resolver else ()
            for place in known or [(url.address,)]:
                unresolved = resolver is not None and not known
                self.replicas.append(Replica(url, place, endpoint_for(url, place), unresolved))
        self._review()

    def start(self) -> None:
        """Begins the work in the background."""
        for name in self.names.values():
            name.follow()

    def retire(self) -> None:
        """Requests under way may go on using it, but nothing is kept up for new ones."""
        self._retired = True
        for name in self.names.values():
            name.stop()
        for replica in self.replicas:
            replica.endpoint.retire()

    def choose(
        self,
        tried: Sequence[Replica[E]] = (),
        cautious: bool = False,
        is_ready: Callable[[E], bool] | None = None,
    ) -> Replica[E]:
        """Whoever uses it must `take` and `free` it. An `unresolved` one is not to be dialled."""
        candidates = self._in_use
        if tried:
            candidates = (
                [each for each in candidates if not any(each.url is x.url for x in tried)]
                or [each for each in candidates if each not in tried]
                or [each for each in candidates if each is not tried[-1]]
                or candidates
            )
        else:
            for replica in self._awaiting_trial:
                if replica.health.trial_is_due(now := self._loop.time(), cautious):
                    replica.health.start_trial(now)
                    return replica
        return self._choice.among(candidates, is_ready)

    def has_untried(self, url: Url, tried: Sequence[Replica[E]]) -> bool:
        """Whether `choose` would give another address of this URL."""
        return any(each.url is url and each not in tried and not each.down for each in self._in_use)

    def why_left_out(self, replica: Replica[E]) -> str | None:
        if replica in self._in_use:
            return None
        if replica.fails_check:
            return "health_check"
        return "failures" if replica.health.left_out else None

    def why_unready(self, replica: Replica[E]) -> str | None:
        """For a protocol in which an address can be down although it accepts connections."""
        return None

    def tell_when_up(self, watcher: Watcher) -> None:
        self._watchers[watcher] = None

    # What its users find out

    def succeeded(self, replica: Replica[E], sent: float) -> None:
        if replica.health.succeeded(sent, self._loop.time()):
            self._say(logging.INFO, "address back", replica)
            self._review()

    def failed(self, replica: Replica[E], sent: float, cause: str) -> None:
        replica.count_failure(cause)
        if self.sole is not None or replica not in self.replicas:
            return
        health = replica.health
        others = [each.health for each in self._in_use if each is not replica]
        if left_out := health.failed(sent, self._loop.time(), others):
            self._say(
                logging.WARNING, "address left out", replica, cause=cause, seconds=health.absence
            )
        if left_out or health.failing:
            self._review()

    def checked(self, replica: Replica[E], failure: str | None) -> None:
        if replica.fails_check != bool(failure) and replica in self.replicas:
            replica.fails_check = bool(failure)
            if failure:
                self._say(logging.WARNING, "health check failed", replica, cause=failure)
            else:
                self._say(logging.INFO, "health check passed", replica)
            self._review()

    def unreachable(self, replica: Replica[E], fault: Fault) -> None:
        """A connect has failed. Probes follow, until one works."""
        if replica in self.replicas:
            if replica.url in self.names and not replica.down:
                self.names[replica.url].hurry()
            self._probed(replica, fault)
            self.probe(replica)

    def probe(self, replica: Replica[E]) -> None:
        """Others are preferred to it until a probe connects. It is down only if one fails."""
        if replica not in self._probers and replica in self.replicas:
            told, wait = partial(self._probed, replica), partial(self._before_probe, replica)
            probe = partial(self._probe, replica)
            self._probers[replica] = asyncio.create_task(keep_probing(probe, told, wait))
            self._review()

    # Keeping the set

    async def _probe(self, replica: Replica[E], timeout: float) -> Fault | None:
        return Fault.DNS if replica.unresolved else await replica.endpoint.probe(timeout)

    async def _before_probe(self, replica: Replica[E]) -> None:
        quick = self._awaited and replica.endpoint.nearby and replica.down is Fault.REFUSED
        await asyncio.sleep(pause(self.random, quick))
        if self._awaited and replica.url in self.names:
            self.names[replica.url].hurry()
        if self._retired and not self._awaited:
            self._stop_probing(replica)
            self._review()
            raise asyncio.CancelledError  # before it starts another probe
        self._review()  # its open connections may have closed or come free

    @property
    def _awaited(self) -> bool:
        return any(each.waiting for each in self._watchers)

    def _probed(self, replica: Replica[E], fault: Fault | None) -> None:
        if fault is None:
            if replica.down:
                self._say(logging.INFO, "address up", replica)
            self._stop_probing(replica)
        else:
            if not replica.down:
                error = self.why_unready(replica) or fault.label
                self._say(logging.WARNING, "address down", replica, error=error)
            replica.down = fault
        self._review()

    def _stop_probing(self, replica: Replica[E]) -> None:
        replica.down = None
        if (prober := self._probers.pop(replica, None)) is not None:
            prober.cancel()

    def _looked_up(self, url: Url, changed: bool) -> None:
        name, old = self.names[url], [each for each in self.replicas if each.url is url]
        places = name.resolver.places
        if changed:
            fields = {"upstream": self.name, "host": url.address.host, "addresses": len(places)}
            level, news = (logging.WARNING, "failed") if name.failing else (logging.INFO, "works")
            log.log(level, f"upstream lookup {news}", extra={"fields": fields})
        if not places:
            self.unreachable(old[0], Fault.DNS)
            return
        known = {each.place for each in old}
        if known == set(places):
            return
        added = [Replica(url, x, self.endpoint_for(url, x)) for x in places if x not in known]
        removed = [each for each in old if each.place not in places]
        self.replicas = [each for each in self.replicas if each not in removed] + added
        for replica in removed + added if self._retired else removed:
            self._stop_probing(replica)
            replica.endpoint.retire()
        if added:
            self._choice.address_added()
        if not old[0].unresolved:
            # Some names give other addresses every time, which is no news.
            level = logging.INFO if len(added) != len(removed) else logging.DEBUG
            for news, replicas in (("address added", added), ("address removed", removed)):
                for replica in replicas:
                    self._say(level, news, replica)
        self._review()

    def _review(self) -> None:
        """Works out which replicas are in use. A filter that leaves none is skipped."""
        now, replicas = self._loop.time(), self.replicas
        reachable = [each for each in replicas if not each.down or each.endpoint.serves(now)]
        usable = reachable or replicas
        usable = [each for each in usable if not each.unresolved] or usable
        usable = [each for each in usable if each not in self._probers] or usable
        usable = [each for each in usable if not each.fails_check] or usable
        if all(each.health.left_out or each.health.failing for each in usable):
            for replica in (each for each in usable if each.health.left_out):
                replica.health.bring_back(now)
                self._say(logging.INFO, "address back", replica)
        self._in_use = [each for each in usable if not each.health.left_out]
        self._awaiting_trial = [each for each in usable if each.health.left_out]
        well = {each for each in self._in_use if not each.down}
        for each in replicas:
            each.out_since = None if each in well else each.out_since or now
        self.sole = replicas[0] if len(replicas) == 1 and not replicas[0].unresolved else None
        if not reachable:
            self.down_since = now if self.down_since is None else self.down_since
        elif self.down_since is not None:
            watchers, self._watchers, self.down_since = self._watchers, {}, None
            for watcher in watchers:
                watcher.reachable()

    def _say(self, level: int, news: str, replica: Replica[E], **more: object) -> None:
        fields = {"upstream": self.name, "address": str(replica.address), **more}
        log.log(level, f"upstream {news}", extra={"fields": fields})
