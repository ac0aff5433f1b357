"""The HTTP/1 readers alone, with no sockets."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.wire.http1.bodies import Chunked
from proxy.wire.http1.heads import Malformed
from tests.support import oracle
from tests.support.messages import FRAGMENTS, ODD_REQUESTS, ODD_RESPONSES, OK, POST
from tests.support.sockets import chunks

splits = st.lists(st.integers(1, 400), max_size=4)


@st.composite
def damaged(draw, originals):
    data = draw(st.sampled_from([*originals, *originals.values()]))
    for _ in range(draw(st.integers(0, 3))):
        line_starts = [at + 1 for at, byte in enumerate(data) if byte == 10] or [0]
        at = draw(st.integers(0, len(data)) | st.sampled_from(line_starts))
        data = data[:at] + draw(st.sampled_from(FRAGMENTS)) + data[at + draw(st.integers(0, 2)) :]
    return data


def byte_by_byte(data):
    return [data[at : at + 1] for at in range(len(data))]


@pytest.mark.parametrize(("odd", "clean"), ODD_REQUESTS.items(), ids=range(len(ODD_REQUESTS)))
def test_an_odd_request_goes_on_in_its_clean_form(odd, clean):
    for pieces in ([odd], byte_by_byte(odd)):
        assert oracle.read_one_request(pieces).onward == clean


@pytest.mark.parametrize(("odd", "clean"), ODD_RESPONSES.items(), ids=range(len(ODD_RESPONSES)))
def test_an_odd_response_goes_on_in_its_clean_form(odd, clean):
    for pieces in ([odd], byte_by_byte(odd)):
        assert oracle.read_one_response(pieces).onward == clean


def test_nothing_follows_a_message_whose_end_another_parser_might_miss():
    assert oracle.read_one_request([POST + b"X: a\n\r\nContent-Length: 5\r\n\r\n"]).rest is None
    both = OK + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
    assert oracle.read_one_response([both]).rest is None


@settings(max_examples=600)
@given(damaged(ODD_REQUESTS), splits)
def test_requests_mean_the_same_to_h11_and_however_they_are_split(data, cuts):
    oracle.check_request(data + POST + b"\r\n", cuts)


@settings(max_examples=600)
@given(damaged(ODD_RESPONSES), splits, st.sampled_from(["GET", "GET", "HEAD"]))
def test_responses_mean_the_same_to_h11_and_however_they_are_split(data, cuts, method):
    oracle.check_response(data, cuts, method)


def test_llhttp_calls_no_lines_clean_that_are_not():
    """What it takes goes on unrepaired, and the next head finds the parser as this one left it."""
    for parts in product([b"a", b":", b" ", b"\r", b"\n", b"\r\n", b"\0"], repeat=4):
        for ending in (b"\r\n\r\n", b"\n\n", b"\n\r\n", b"\r\n\n"):
            for name in (b"\r\n", b"\r\nX:", b"\r\nConnection:"):
                head = POST[:-2] + name + b"".join(parts) + ending
                reading = oracle.read_one_request([head])
                assert reading is None or reading.onward.startswith(POST)


@pytest.mark.parametrize("last", [b"TE: x", b"X: \x01", b"X[]: \0", b"no colon"])
def test_a_head_that_turns_out_unusual_at_its_end_takes_no_time(last):
    """With a regular expression that can match a line in two ways, this would never end."""
    lines = b"X: a\r\n" * 500 + last + b"\r\n\r\n"
    oracle.check_request(POST + lines, [])
    oracle.check_response(OK + lines, [])


@given(
    st.lists(st.sampled_from([b"a", b"\r\n", b"0\r\n\r\n", b"\r\n1\r\n", b"b" * 600]), max_size=60),
    splits,
    st.booleans(),
)
def test_chunks_that_look_like_framing_end_where_they_do(pieces, cuts, is_request):
    after = chunks(b"a", b"b")
    framer, body = Chunked(oracle.READER, is_request), b""
    packets = oracle.packets(chunks(*pieces) + after, cuts)
    while not framer.complete:
        body += framer.feed(packets.pop(0))
    assert (body, framer.rest + b"".join(packets)) == (b"".join(pieces), after)


@pytest.mark.parametrize("size", [b"", b"-1", b"+1", b"0x1", b" 1", b"1 1", b"1_0", b"1" * 17])
def test_a_chunks_size_is_hexadecimal_digits_alone(size):
    for before in (b"", b"1\r\na\r\n" * 20):
        with pytest.raises(Malformed):
            Chunked(oracle.READER, is_request=False).feed(before + size + b"\r\na\r\n0\r\n\r\n")


def test_the_largest_size_is_only_a_large_chunk():
    framer = Chunked(oracle.READER, is_request=True)
    assert (framer.feed(b"f" * 16 + b"\r\nab"), framer.feed(b"c"), framer.complete) == (
        b"ab",
        b"c",
        False,
    )


def test_what_connection_names_is_no_trailer_either():
    head = POST + b"Connection: X-Hop\r\nTransfer-Encoding: chunked\r\n\r\n"
    onward = oracle.read_one_request([head + chunks(trailers=b"X-Hop: 1\r\nX: 2\r\n")]).onward
    assert onward.endswith(b"\r\n\r\n0\r\nX: 2\r\n\r\n")
