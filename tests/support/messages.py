"""Odd but unambiguous messages, each with its clean form, and parts from which to make others."""

POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
CHUNKED_POST = POST + b"Transfer-Encoding: chunked\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = b"Content-Length: 2\r\n\r\nok"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CHUNKS = b"2\r\nok\r\n0\r\n\r\n"

ODD_CHUNKS = {
    **dict.fromkeys(
        [b"%b\r\nok\r\n0\r\n\r\n" % x for x in (b"0002", b"2 ", b"2;", b"2 ;a = b", b"2;a=b/c==")],
        CHUNKS,
    ),
    b"2\r\nok\r\n000;last\r\nContent-Length: 2\r\nConnection: x\r\n\r\n": CHUNKS,
    b"2\r\nok\r\n0\r\nX: \x01\r\nx:\r\n\r\n": b"2\r\nok\r\n0\r\nX: \x01\r\nx:\r\n\r\n",
    b"1\r\n\r\r\n1\r\n\n\r\n" * 20 + b"0\r\n\r\n": b"28\r\n%b\r\n0\r\n\r\n" % (b"\r\n" * 20),
}


def _unchanged(*messages):
    return {each: each for each in messages}


ODD_REQUESTS = {
    **_unchanged(
        *(b"%b / HTTP/1.1\r\nHost: a\r\n\r\n" % x for x in (b"LIST", b"VERSION-CONTROL", b"Ban")),
        b'GET /\xc3\xa9\xff|{}"<>\\#f HTTP/1.1\r\nHost: a\r\n\r\n',
        b"GET / HTTP/1.1\r\nHost:\r\n\r\n",
        POST + b"Content-Type: a\r\nContent-Type: b\r\nUser-Agent: a\r\nUser-Agent: a\r\n\r\n",
        POST + b"Cookie: \x01\x7f\r\nSec-WebSocket-Key1: a\r\nExpect: other\r\n\r\n",
        POST + b"content-LENGTH:\t02\t\r\n\r\nok",
    ),
    b"POST / HTTP/1.1\nHost: a\nContent-Length: 2\n\nok": POST + SIZED,
    b"POST / HTTP/1.1\r\nHost: a\nX: b\r\n\n": POST + b"X: b\r\n\r\n",
    b"\r\nPOST  /  HTTP/1.2 \r\nHost: a\r\n\r\n": POST + b"\r\n",
    POST + b"X: a\r\n\t b\r\n\r\n": POST + b"X: a b\r\n\r\n",
    POST + b"Upgrade: x\r\nConnection: a b\r\n\r\n": POST + b"\r\n",
    POST + b"transfer-encoding: GZIP , Chunked\r\n\r\n" + CHUNKS: (
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n" + CHUNKS
    ),
    **{CHUNKED_POST + odd: CHUNKED_POST + clean for odd, clean in ODD_CHUNKS.items()},
}

ODD_RESPONSES = {
    **_unchanged(
        b"HTTP/1.1 999 \x01\xff\r\n" + SIZED,
        OK + b"Set-Cookie: a=\x01\x7f\r\nX[y]: a\r\nX y: a\r\nX\xc3\xa9:\r\n" + SIZED,
    ),
    **dict.fromkeys(
        [
            b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok",
            *(x + b"\r\n" + SIZED for x in (b"HTTP/1.1  200\tOK", b"http/2.0 200OK")),
            b"\r\n" + OK + SIZED,
            OK + b"Content-Length: 2\r\n" + SIZED,
            OK + b"Content-Length: 2, 02\r\n\r\nok",
            OK + b"Content-Length : 2\r\n\r\nok",
            OK + b"Transfer-Encoding: identity\r\n" + SIZED,
            OK + b"Transfer-Encoding:\r\n" + SIZED,
        ],
        OK + SIZED,
    ),
    b"HTTP/1.1 200\r\n" + SIZED: b"HTTP/1.1 200 \r\n" + SIZED,
    OK + b"X-A : b\r\n" + SIZED: OK + b"X-A: b\r\n" + SIZED,
    OK + b"X: a\n" + SIZED: OK + b"X: a\r\n" + SIZED,
    OK + b"X: a\rContent-Length: 9\r\n" + SIZED: OK + b"X: a Content-Length: 9\r\n" + SIZED,
    OK + b"X: a\r\n Content-Length: 9\r\n" + SIZED: OK + b"X: a Content-Length: 9\r\n" + SIZED,
    **dict.fromkeys(
        [
            OK + b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS,
            OK + b"Transfer-Encoding: chunked, chunked\r\n\r\n" + CHUNKS,
            OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS,
            b"HTTP/1.0 200 OK\nTransfer-Encoding: chunked\n\n2\nok\n0\n\n",
        ],
        CHUNKED + CHUNKS,
    ),
    **{CHUNKED + odd: CHUNKED + clean for odd, clean in ODD_CHUNKS.items()},
}

FRAGMENTS = [
    *(bytes([each]) for each in b"\r\n\0\t\x0b :;,019f"),
    *(b"\r\n", b"\r\n\r\n", b"\n\n", b"\r\n ", b"0\r\n\r\n", b"1\r\na\r\n" * 10),
    *(b"Content-Length: 3\r\n", b"content-length: 0\r\n", b"Transfer-Encoding: chunked\r\n"),
    *(b"Connection: close\r\n", b"Connection: keep-alive\r\n", b"Connection: X, Upgrade\r\n"),
    *(b"Keep-Alive: timeout=5\r\n", b"Host: b\r\n", b"Upgrade: h2c, x\r\n", b"TE: trailers\r\n"),
    *(b"Expect: 100-continue\r\n", b"HTTP/1.1 103 X\r\n\r\n", b"204", b"304", b"HTTP/1.0"),
]
