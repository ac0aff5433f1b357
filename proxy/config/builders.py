"""Blocks whose keys make one value together, and the rules between those keys."""

import os
from base64 import b64encode
from typing import Any

from proxy.config.places import Place, Unusable
from proxy.config.proxies import through
from proxy.policy.settings import (
    Condition,
    FixedFallback,
    HeaderWait,
    HealthCheck,
    Inject,
    ListenTls,
    Match,
    StaleFallback,
    Tls,
    Upstream,
    UpstreamFallback,
)

Values = dict[str, Any]


def as_written(values: Values, place: Place) -> Values:
    return values


def with_place(values: Values, place: Place) -> tuple[Values, Place]:
    """For a block that can be finished only once the rest of the policy is known."""
    return values, place


def beside_policy(file: str, place: Place) -> str:
    # Symlinks stay unresolved: a ConfigMap's real folder is deleted at its next update.
    return os.path.join(os.path.dirname(place.source.file), file)


def build_tls(values: Values, place: Place) -> Tls:
    _find_files(values, place)
    if place["key_file"] and not place["cert_file"]:
        place["key_file"].report("is of no use without its certificate; add cert_file")
    return Tls(**values)


def build_listen_tls(values: Values, place: Place) -> ListenTls:
    _find_files(values, place)
    if "cert_file" not in values:
        place.refuse_without("cert_file", "cert.pem")
    return ListenTls(**values)


def _find_files(values: Values, place: Place) -> None:
    for name in [name for name in values if name.endswith("_file")]:
        file = values[name] = beside_policy(values[name], place)
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            place[name].report(
                f"{place[name].quote(file)} is not a readable file; "
                "a relative path starts at the policy file's folder"
            )


def build_health_check(values: Values, place: Place) -> HealthCheck:
    if "path" not in values:
        place.refuse_without("path", "/healthz")
    return HealthCheck(**values)


def build_upstream(values: Values, place: Place) -> Upstream:
    """The upstream still lacks its name."""
    if "urls" not in values:
        place.refuse_without("url", "http://127.0.0.1:8000")
    written = values["urls"]
    values["urls"] = tuple(dict.fromkeys(entry.url for entry in written))
    if len(set(map(str, values["urls"]))) < len(values["urls"]):
        place.report("two of its URLs differ only in their query; make them two upstreams")
    if len({entry.login for entry in written}) > 1:
        place.report("its URLs differ in user or password; give all of them the same")
    elif login := written[0].login:
        headers = values.get("set_headers", ())
        if any(name.lower() == b"authorization" for name, _ in headers):
            place["set_headers"].report("sets Authorization, as the URL's user does; keep one")
        values["set_headers"] = (*headers, (b"Authorization", b"Basic " + b64encode(login)))
    if "proxy" in values:
        values["urls"] = through(values.pop("proxy"), values["urls"], place["proxy"])
    upstream = Upstream(name="", **values)
    if upstream.tls != Tls() and not any(url.secure for url in upstream.urls):
        place["tls"].report("has no effect on a plain URL; start the URL with https://")
    return upstream


def build_match(values: Values, place: Place) -> Match:
    given = [name for name in ("prefix", "path", "regex") if place[name]]
    if len(given) > 1 and "path" in given:
        place[given[1]].report(f"cannot be combined with {given[0]}; keep one")
    return Match(**values)


def build_condition(values: Values, place: Place) -> Condition:
    condition = Condition(**values)
    if not (condition.statuses or condition.headers or condition.body or place.has_mistake):
        place.report("would hold for every response; add status, headers or body")
    return condition


def build_header_wait(values: Values, place: Place) -> HeaderWait:
    if "header" not in values:
        place.refuse_without("header", "x-ratelimit-reset")
    return HeaderWait(**values)


def build_inject(values: Values, place: Place) -> Inject:
    if place.has_mistake:
        raise Unusable
    inject = Inject(**values)
    if not (inject.status or inject.error or inject.delay):
        place.refuse("fakes nothing; add status, error or delay, or write off")
    if inject.status and inject.error:
        place["error"].report("leaves no answer to have a status; remove one of the two")
    if inject.headers and not inject.status:
        place["headers"].report("are those of a faked answer; add status")
    if inject.delay and inject.error == "timeout":
        place["delay"].report("has no effect, as a timeout never answers; remove one of the two")
    if inject.every and not inject.length:
        place["every"].report("needs to know how long each spell lasts; add for, as in for: 5s")
    elif inject.every and inject.length and inject.every <= inject.length:
        place["every"].report("leaves no pause; make it longer than for, or remove both")
    return inject


def build_fallback(values: Values, place: Place) -> object:
    options: Values = {name: values.pop(name) for name in ("after", "when") if name in values}
    kinds = [name for name in ("max_age", "names") if name in values]
    if place.has_mistake:
        raise Unusable
    if "send_credentials" in values:
        if "names" not in values:
            place["send_credentials"].refuse("is for a fallback upstream; add one, or remove this")
        options["send_credentials"] = values.pop("send_credentials")
    if not values or (kinds and len(values) > 1):
        place.refuse("must be of one kind; write stale, or upstream, or status, headers and body")
    if kinds:
        return (StaleFallback if "max_age" in values else UpstreamFallback)(**values, **options)
    fixed = FixedFallback(**values, **options)
    if fixed.body and fixed.status in (204, 205, 304):
        place["body"].report(f"a {fixed.status} cannot have a body; remove it, or change status")
    return fixed
