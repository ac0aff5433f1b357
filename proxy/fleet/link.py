"""This proxy's two connections to the server: one sends, and one listens.

Any error or delay ends both. The proxy then works alone until both have been shown to work again.
They are plain connections: the library's client reconnects unasked, and may take long to close.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from importlib.resources import files
from random import Random
from typing import Any

from redis import RedisError
from redis.asyncio import Connection, SSLConnection

from proxy.engine.fleet import Booked, Fleet, Group
from proxy.engine.lag import within
from proxy.fleet import messages
from proxy.fleet.messages import Malformed, name_of
from proxy.policy import settings
from proxy.policy.bookings import BATCH, CUT, HORIZON, JUMP, LEADS_FOR, TOLD_EVERY, Booking
from proxy.policy.breaker.marks import MEMBER
from proxy.policy.breaker.peers import Report
from proxy.policy.rate import LEAST_RATE

log = logging.getLogger("proxy.fleet")

# A caller under a shared rate can wait this long for a server that has frozen, so it is short.
PATIENCE = 0.4
JOINING_PATIENCE = 5.0  # nobody waits for that, and it takes a lookup, TLS and a login
CHECK_EVERY = 2.5  # so that an idle proxy notices a lost server within 3 s
REJOIN_AFTER = 0.5, 1.5  # spread, so that a fleet does not come back in one burst
MOST_AT_ONCE = 256  # commands, so that a long queue is not taken for a slow server

BOOK = files(__package__).joinpath("book.lua").read_text()

Command = tuple[bytes | str | float, ...]


class Link(Fleet):
    def __init__(self, wanted: settings.Fleet, random: Random) -> None:
        # Channels are common to all of a server's databases.
        super().__init__((wanted.name, wanted.url.database), secrets.randbits(48))
        self.settings, self._random = wanted, random
        self.tried = asyncio.Event()  # to join, once
        self._loop = asyncio.get_running_loop()
        self._everyone, self._own = name_of(self.id), name_of(self.id, self.member)
        self._sender, self._listener = connection_to(wanted), connection_to(wanted)
        self._topics: dict[bytes, int] = {}  # those subscribed to, by channel
        self._outbox: list[tuple[Command, Booked | None]] = []
        self._has_work, self._has_echo = asyncio.Event(), asyncio.Event()
        self._checks_at = 0.0
        self._task: asyncio.Task[None] | None = None
        self._is_retired = False

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._keep_joined())

    def retire(self) -> None:
        self._is_retired = True
        self._part()
        if self._task is not None:
            self._task.cancel()

    async def closed(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    def add(self, group: Group) -> None:
        super().add(group)
        if group.topic not in self.sizes:
            self._checks_at = 0
            self._has_work.set()

    def tell(self, group: Group, report: Report) -> None:
        message = messages.write_report(group.route, report)
        self._send(("PUBLISH", name_of(group.topic), message))

    def book(self, group: Group, owner: int, booking: Booking, then: Booked) -> None:
        self._send(booking_command(group.topic, group.route, owner, booking), then)

    def _send(self, command: Command, then: Booked | None = None) -> None:
        self._outbox.append((command, then))
        self._has_work.set()

    async def _keep_joined(self) -> None:
        while True:
            try:
                await self._join_and_serve()
            except Exception as error:
                if self._is_retired:  # a task group drops a cancellation that comes with an error
                    return
                self._lose(error)
            finally:
                for connection in self._sender, self._listener:
                    await connection.disconnect(nowait=True)
            await asyncio.sleep(self._random.uniform(*REJOIN_AFTER))

    async def _join_and_serve(self) -> None:
        self._topics = {}
        async with within(JOINING_PATIENCE):
            await _execute(
                self._listener, [("SUBSCRIBE", self._everyone), ("SUBSCRIBE", self._own)]
            )
            # An ACL may allow the rest and refuse this.
            trial = booking_command(self.id, self.member, 0, Booking(self.member))
            messages.read_grant((await _execute(self._sender, [trial]))[0])
        async with asyncio.TaskGroup() as group:
            group.create_task(self._listen())
            await self._check()
            self.joined, self.error = True, None
            self.tried.set()
            fields = {"fleet": str(self.settings.url), "size": self.size}
            log.info("fleet joined", extra={"fields": fields})
            while True:
                await self._wait_for_work()
                if self._loop.time() >= self._checks_at:
                    await self._check()
                await self._flush()

    async def _wait_for_work(self) -> None:
        if not self._outbox:
            timer = self._loop.call_at(self._checks_at, self._has_work.set)
            try:
                await self._has_work.wait()
            finally:
                timer.cancel()
        self._has_work.clear()

    async def _flush(self) -> None:
        if not (batch := self._outbox[:MOST_AT_ONCE]):
            return
        async with within(PATIENCE):
            replies = await _execute(self._sender, [command for command, _ in batch])
        for (_, then), reply in zip(batch, replies, strict=True):
            if then is not None:
                then(messages.read_grant(reply))
            del self._outbox[0]  # only now, so that no error can leave a caller waiting

    async def _check(self) -> None:
        """Follows the policy's upstreams, counts their members, and has a message come back."""
        self._checks_at = self._loop.time() + CHECK_EVERY
        old, self._topics = self._topics, {name_of(topic): topic for topic, _ in self.groups}
        if added := self._topics.keys() - old.keys():
            # It must be among those counted. Its own channel is confirmed last, as an echo.
            async with self._until_echo():
                await self._listener.send_command("SUBSCRIBE", *added, self._own)
        async with self._until_echo():
            if removed := old.keys() - self._topics.keys():
                await self._listener.send_command("UNSUBSCRIBE", *removed)
            count: Command = "PUBSUB", "NUMSUB", self._everyone, *self._topics
            # After a failover the old primary passes messages on, but not to the new one's proxies.
            write: Command = "SET", self._everyone, "", "EX", 1
            counts, *_ = await _execute(self._sender, [count, write, ("PUBLISH", self._own, "")])
        self.size, *sizes = (max(1, int(each)) for each in counts[1::2])
        self.sizes = dict(zip(self._topics.values(), sizes, strict=True))

    @contextlib.asynccontextmanager
    async def _until_echo(self) -> AsyncIterator[None]:
        self._has_echo.clear()
        async with within(PATIENCE):
            yield
            await self._has_echo.wait()

    async def _listen(self) -> None:
        while True:
            match await self._listener.read_response():
                case [_, self._own, _]:
                    self._has_echo.set()
                case [b"message", channel, message] if channel in self._topics:
                    with contextlib.suppress(Malformed):
                        self._hand_over(self._topics[channel], message)
            await asyncio.sleep(0)  # or a flood of messages would hold up requests

    def _hand_over(self, topic: int, message: bytes) -> None:
        route, news = messages.read(message)
        if (group := self.groups.get((topic, route))) is None:
            return
        if not isinstance(news, Report):
            if group.on_totals is not None:
                group.on_totals(*news)
        elif group.on_report is not None and news.marks[MEMBER] != self.member:
            group.on_report(news)

    def _lose(self, error: Exception) -> None:
        is_news, self.error = self.error is None, _cause_of(error, self.settings.url.password)
        self._part()
        self.tried.set()
        if is_news:
            fields = {"fleet": str(self.settings.url), "error": self.error}
            log.warning("fleet lost", extra={"fields": fields})

    def _part(self) -> None:
        if self.joined:
            self.joined, self.lost_at = False, self._loop.time()
        unsent, self._outbox = self._outbox, []
        for then in filter(None, (then for _, then in unsent)):
            then(None)


def booking_command(topic: int, route: int, owner: int, booking: Booking) -> Command:
    message = name_of(topic), messages.before_totals(route, owner)
    constants = BATCH, HORIZON, LEADS_FOR, TOLD_EVERY, CUT, JUMP, LEAST_RATE
    return "EVAL", BOOK, 1, name_of(route, owner), *message, *constants, *booking


def connection_to(wanted: settings.Fleet) -> Connection:
    url, tls = wanted.url, wanted.tls
    options: dict[str, Any] = {
        "host": url.address.host,
        "port": url.address.port,
        "db": url.database,
        "username": url.user or None,
        "password": url.password or None,
        "protocol": 2,
        "socket_timeout": None,
        "socket_connect_timeout": JOINING_PATIENCE,
    }
    if not url.secure:
        return Connection(**options)
    return SSLConnection(
        ssl_ca_certs=tls.ca_file, ssl_certfile=tls.cert_file, ssl_keyfile=tls.key_file, **options
    )


async def _execute(connection: Connection, commands: list[Command]) -> list[Any]:
    await connection.send_packed_command(connection.pack_commands(commands))
    return [await connection.read_response() for _ in commands]


def _cause_of(error: Exception, password: str) -> str:
    if isinstance(error, ExceptionGroup):
        return _cause_of(error.exceptions[0], password)
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, Malformed):
        return "an answer makes no sense"
    text = str(error) if isinstance(error, RedisError | OSError) else repr(error)
    # A server that does not know AUTH quotes its arguments, and cuts a long one short.
    text = text.partition(", with args")[0]
    return (text.replace(password, "(hidden)") if password else text)[:200]
