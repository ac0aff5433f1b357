"""Symmetric signatures by Standard Webhooks 1.0.0."""

import base64
import hmac

from proxy.policy.settings import Field


def signature_fields(key: bytes, id: str, now: float, body: bytes | bytearray) -> list[Field]:
    timestamp = b"%d" % now
    signature = hmac.new(key, b"%b.%b." % (id.encode(), timestamp), "sha256")
    signature.update(body)
    return [
        (b"webhook-id", id.encode()),
        (b"webhook-timestamp", timestamp),
        (b"webhook-signature", b"v1," + base64.b64encode(signature.digest())),
    ]
