"""Draws the healthy traffic of a random world: its endpoints, tenants and callers."""

import math
from dataclasses import replace
from random import Random

from proxy.lab.faults import slowest_answer
from proxy.lab.scenario import Callers

QUICKEST, SLOWEST = 0.001, 3  # an endpoint's median answer
LEAST_PATIENCE, MOST_PATIENCE = 0.25, 120

NOUNS = ("users", "orders", "items", "files", "reports", "teams", "invoices", "jobs")
SHAPES = (
    "/{noun}",
    "/{noun}/{key}",
    "/{noun}/{key}",
    "/{noun}/{key}/avatar",
    "/{noun}/{key}/history",
    "/{noun}/{key}/parts/{id}",
    "/{key}/{noun}",
    "/{noun}?page={id}",
    "/search?q={word}",
)
METHOD_MIXES = (
    {"GET": 1},
    {"GET": 8, "POST": 2},
    {"GET": 6, "POST": 2, "PUT": 1, "PATCH": 0.5, "DELETE": 0.5},
    {"GET": 6, "POST": 2, "PUT": 1, "PATCH": 0.5, "DELETE": 0.5},
    {"GET": 1, "PUT": 1},
    {"GET": 2, "POST": 8},
    {"POST": 1},
)
TENANTS = ("acme", "globex", "initech", "hooli", "stark", "wayne", "wonka", "tyrell")


def log_uniform(random: Random, least: float, most: float) -> float:
    return math.exp(random.uniform(math.log(least), math.log(most)))


def draw_traffic(random: Random) -> list[Callers]:
    """Their rates are shares, which add up to 1."""
    streams = _endpoints(random)
    if random.random() < 0.1:
        streams.append(_long_polls(random))
    if random.random() < 0.5:
        streams = _among_tenants(streams, random)
    if random.random() < 0.12:
        streams.append(_impatient_client(streams[0], random))
    total, request_ids = sum(each.rate for each in streams), random.random() < 0.5
    return [replace(each, rate=each.rate / total, request_ids=request_ids) for each in streams]


def _shares(count: int, random: Random) -> list[float]:
    """Uneven, as popularity is."""
    weights = [log_uniform(random, 1, 30) for _ in range(count)]
    return [weight / sum(weights) for weight in weights]


def _endpoints(random: Random) -> list[Callers]:
    mix = random.choice(METHOD_MIXES)
    root, key = random.choice(("", "/api", "/api/v2")), random.choice(("{id}", "{hex}", "{word}"))
    nouns = random.sample(NOUNS, random.randint(1, 3))
    found: dict[tuple[str, str], None] = {}  # an ordered set
    for _ in range(random.choice((1, 2, 3, 4, 6, 8))):
        method = random.choices(list(mix), list(mix.values()))[0]
        shape = random.choice(SHAPES).replace("{noun}", random.choice(nouns))
        found[method, root + shape.replace("{key}", key)] = None
    usual, skew = log_uniform(random, QUICKEST, SLOWEST), random.uniform(0.05, 0.7)
    # Either one client library sets the patience, or each place in the code has its own.
    shared = random.random() < 0.6 and log_uniform(random, LEAST_PATIENCE, MOST_PATIENCE)
    streams = []
    for (method, path), share in zip(found, _shares(len(found), random), strict=True):
        median = min(SLOWEST, max(QUICKEST, usual * random.lognormvariate(0, 0.9)))
        callers = Callers(rate=share, methods=(method,), path=path, answer_time=median, skew=skew)
        patience = shared or log_uniform(random, LEAST_PATIENCE, MOST_PATIENCE)
        # Nobody keeps a timeout that healthy answers miss.
        streams.append(replace(callers, patience=max(patience, 1.2 * slowest_answer(callers))))
    return streams


def _long_polls(random: Random) -> Callers:
    polls = Callers(
        "long polls",
        rate=log_uniform(random, 0.02, 0.5),
        path="/events?after={id}",
        answer_time=random.uniform(4, 15),
        skew=0.5,
        long_poll=True,
    )
    # Some clients wait until the server answers, and others hang up and ask again.
    return replace(polls, patience=1.2 * random.choice((slowest_answer(polls), polls.answer_time)))


def _among_tenants(streams: list[Callers], random: Random) -> list[Callers]:
    shown_by = random.choice(("path", "host", "header", "query"))
    names = random.sample(TENANTS, random.choice((2, 3, 5, 8)))
    return [
        _for_tenant(replace(callers, rate=callers.rate * share, tenant=name), shown_by)
        for name, share in zip(names, _shares(len(names), random), strict=True)
        for callers in streams
    ]


def _for_tenant(callers: Callers, shown_by: str) -> Callers:
    match shown_by:
        case "path":
            return replace(callers, path="/{tenant}" + callers.path)
        case "host":
            return replace(callers, headers=(("Host", f"{callers.tenant}.example"),))
        case "header":
            return replace(callers, headers=(("X-Tenant", callers.tenant),))
    joint = "&" if "?" in callers.path else "?"
    return replace(callers, path=callers.path + joint + "tenant={tenant}")


def _impatient_client(others: Callers, random: Random) -> Callers:
    """It asks for what others ask for, and mostly leaves before a healthy answer."""
    return replace(
        others,
        name="impatient",
        rate=log_uniform(random, 0.03, 1),
        patience=others.answer_time * random.uniform(0.2, 1),
        headers=(*others.headers, *random.choice(((), (("User-Agent", "hasty"),)))),
    )
