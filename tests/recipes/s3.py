"""Steps for a mock S3. It checks Signature Version 4 by itself, with no code from the client."""

import hashlib
import hmac
import re
from urllib.parse import parse_qsl, quote

from tests.support.sockets import reply

SECRET = "dummy-secret"


def s3_error(status, code):
    return reply(status, f'<?xml version="1.0"?>\n<Error><Code>{code}</Code></Error>'.encode())


def is_signed(message, own_host):
    scope, names, signature = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=[^/]+/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
        message.header("authorization"),
    ).groups()
    signed = names.split(";")
    amazons = {name.lower() for name, _ in message.fields if name.lower().startswith("x-amz-")}
    if message.header("host") != own_host or not {"host", *amazons} <= set(signed):
        return False
    path, _, query = message.target.partition("?")
    pairs = sorted(parse_qsl(query, keep_blank_values=True))
    canonical = [
        message.first_line.split()[0].decode(),
        path,
        "&".join(f"{quote(key, safe='')}={quote(value, safe='')}" for key, value in pairs),
        "".join(f"{name}:{message.header(name)}\n" for name in signed),
        names,
        hashlib.sha256(message.body).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", message.header("x-amz-date"), scope, digest])
    key = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def if_signed(response, missing=0):
    """Sends `response`, less its last `missing` bytes, to a request whose signature holds."""

    async def step(peer, message):
        if message.header("expect"):
            peer.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        await peer.read_body(message)
        if not is_signed(message, "{}:{}".format(*peer.writer.get_extra_info("sockname"))):
            peer.send(s3_error(403, "SignatureDoesNotMatch"))
            return
        peer.send(response[: len(response) - missing])
        if missing:
            peer.close()

    return step
