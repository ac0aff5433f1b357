"""The block `deduplicate`, and the settings that would undo its promise."""

from collections.abc import Iterator
from dataclasses import replace

from proxy.config.builders import Values, beside_policy
from proxy.config.places import Place
from proxy.config.shapes import Patch
from proxy.policy import stores
from proxy.policy.retry import READS
from proxy.policy.settings import Policy, Retry


def with_store_found(changes: Values, place: Place) -> Values:
    patch = changes.get("deduplicate")
    if not patch or stores.is_url(store := patch.changes.get("store") or "") or not store:
        return changes
    found = patch.changes | {"store": beside_policy(store, place)}
    return changes | {"deduplicate": replace(patch, changes=found)}


def check_deduplicate(policy: Policy, changes: Values, place: Place) -> None:
    """A mistake is reported where the second of two clashing keys is written."""
    if policy.deduplicate is None:
        return
    wrote_it = isinstance(changes.get("deduplicate"), Patch)
    if wrote_it and not policy.deduplicate.store and not place["deduplicate"].has_mistake:
        place["deduplicate"].report("has no store; add one like store: keys.db")
    for block, setting, fix in _resending(policy):
        if wrote_it or block in changes:
            place["deduplicate" if wrote_it else block].report(
                f"{setting} would resend a write to an app that needs deduplicate; {fix}"
            )


def _resending(policy: Policy) -> Iterator[tuple[str, str, str]]:
    retry = policy.retry
    if retry.idempotency_key != "ignore":
        fix = "write ignore here, and set it in the caller's sidecar"
        yield "retry", f"retry.idempotency_key: {retry.idempotency_key}", fix
    if writes := retry.idempotent_methods - Retry().idempotent_methods - READS:
        yield "retry", f"{min(writes)} in retry.idempotent_methods", "take it out of that list"
    if policy.deliver:
        yield "deliver", "deliver", "keep one of the two"
