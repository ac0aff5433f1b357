"""The OpenAI and Anthropic recipes."""

import asyncio
import json

import pytest

from tests.recipes.scripts import api_error, json_reply
from tests.support.sockets import HOST, ask

CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
COMPLETION = json_reply(200, {"choices": [{"message": {"content": "Hi there"}}]})
RATE_LIMIT = api_error(429, {"retry-after-ms": "1"}, code="rate_limit_exceeded")
OVERLOADED = api_error(503, code="server_is_overloaded")
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
INFERENCE = [("openai", "/v1/chat/completions"), ("anthropic", "/v1/messages")]
CREATING = [
    ("openai", "/v1/responses", {}),
    ("openai", "/v1/batches", {}),
    ("openai", "/v1/fine_tuning/jobs", {}),
    ("anthropic", "/v1/messages/batches", {}),
    ("anthropic", "/v1/files", {}),
    ("anthropic", "/v1/messages?beta=true", {"anthropic-beta": "mcp-client-2025-04-04"}),
]


@pytest.fixture
def openai():
    return pytest.importorskip("openai")


def client_of(openai, port):
    """With its own retries left on, which is the worse case."""
    return openai.AsyncOpenAI(api_key="dummy", base_url=f"http://{HOST}:{port}/v1")


def event(data):
    payload = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def token(text):
    return event(json.dumps({"choices": [{"index": 0, "delta": {"content": text}}]}))


def streaming(first_token_seen, complete):
    async def step(peer, message):
        await peer.read_body(message)
        peer.send(STREAM + token("Hi"))
        await first_token_seen.wait()
        if complete:
            peer.send(token(" there") + event("[DONE]") + b"0\r\n\r\n")
        peer.close()

    return step


async def read_stream(openai, port, first_token_seen):
    tokens = []
    async with client_of(openai, port) as client:
        async for chunk in await client.chat.completions.create(**CHAT, stream=True):
            tokens.append(chunk.choices[0].delta.content)
            first_token_seen.set()
    return tokens


async def test_the_client_gets_its_completion_through_every_transient_fault(recipe, openai):
    mock, port = await recipe("openai", RATE_LIMIT, api_error(500), OVERLOADED, "reset", COMPLETION)
    async with client_of(openai, port) as client:
        completion = await client.chat.completions.create(**CHAT)
    assert completion.choices[0].message.content == "Hi there"
    assert mock.requests[-1].header("retry-attempt") == "4"


async def test_a_stream_is_retried_until_it_starts_and_then_flows_token_by_token(recipe, openai):
    seen = asyncio.Event()
    mock, port = await recipe("openai", RATE_LIMIT, OVERLOADED, streaming(seen, complete=True))
    assert await read_stream(openai, port, seen) == ["Hi", " there"]
    assert mock.requests[-1].header("retry-attempt") == "2"


async def test_a_stream_that_breaks_off_is_an_error_and_is_not_repeated(recipe, openai):
    seen = asyncio.Event()
    mock, port = await recipe("openai", streaming(seen, complete=False))
    with pytest.raises(openai.APIConnectionError):
        await read_stream(openai, port, seen)
    assert len(mock.requests) == 1


async def test_the_clients_retries_do_not_multiply_ours(recipe, openai):
    mock, port = await recipe("openai", OVERLOADED)
    async with client_of(openai, port) as client:
        with pytest.raises(openai.InternalServerError):
            await client.chat.completions.create(**CHAT)
    assert len(mock.requests) == 6


async def test_a_response_goes_again_after_an_overloaded_model(recipe):
    _, port = await recipe("openai", OVERLOADED, 200)
    assert (await ask(port, "POST", "/v1/responses", b"{}")).status == 200


async def test_the_client_does_not_repeat_a_response_whose_outcome_is_unknown(recipe, openai):
    mock, port = await recipe("openai", "reset")
    async with client_of(openai, port) as client:
        with pytest.raises(openai.InternalServerError) as raised:
            await client.responses.create(model="any", input="Hello")
    assert "outcome=unknown" in raised.value.response.headers["proxy-status"]
    assert len(mock.requests) == 1


@pytest.mark.parametrize("fault", [529, 500, 504, 429, "reset"])
async def test_a_message_is_repeated_after_a_transient_fault(recipe, fault):
    _, port = await recipe("anthropic", fault, 200)
    assert (await ask(port, "POST", "/v1/messages", b"{}")).status == 200


async def test_an_overload_that_lasts_tells_anthropics_client_to_stop(recipe):
    _, port = await recipe("anthropic", api_error(529, {"x-should-retry": "true"}))
    response = await ask(port, "POST", "/v1/messages/batches", b"{}")
    assert (response.status, response.header("x-should-retry")) == (529, "false")
    assert "retries=5" in response.header("proxy-status")


@pytest.mark.parametrize(("name", "target", "headers"), CREATING)
@pytest.mark.parametrize("fault", [503, "reset"])
async def test_a_post_that_creates_goes_again_only_after_a_rate_limit(
    recipe, name, target, headers, fault
):
    mock, port = await recipe(name, RATE_LIMIT, fault, 200)
    assert (await ask(port, "POST", target, b"{}", headers)).status >= 500
    assert len(mock.requests) == 2


@pytest.mark.parametrize(("name", "target"), INFERENCE)
@pytest.mark.parametrize(("first", "advice", "status"), [(500, "false", 500), (400, "true", 200)])
async def test_x_should_retry_beats_the_status(recipe, name, target, first, advice, status):
    _, port = await recipe(name, api_error(first, {"x-should-retry": advice}), 200)
    assert (await ask(port, "POST", target, b"{}")).status == status


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("openai", {"type": "insufficient_quota", "code": "credit_balance_exhausted"}),
        ("anthropic", {"details": {"error_code": "enforced_spend_limit_reached"}}),
    ],
)
async def test_running_out_of_money_is_not_retried(recipe, name, error):
    _, port = await recipe(name, api_error(429, **error), 200)
    assert (await ask(port, "POST", dict(INFERENCE)[name], b"{}")).status == 429
