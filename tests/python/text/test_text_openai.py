"""meshc serve --api openai, through OpenAI's own client."""

import concurrent.futures
import json
import os
import signal

import numpy as np
import openai
import pytest

from harness import DEADLINE, error_of, meshc, wait_until
from services import FROM_PAGES, OWN_HOSTS, reply_on, serving
from texts import ChatModel, SmallEncoder, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CHAT = "/v1/chat/completions"
HELLO = [user("Guten Tag, 東京!")]
ENDLESS = {"messages": HELLO, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("openai"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="module")
def service(small):
    with serving(small.gguf, api="openai", n=2, max_queue=24, max_body="1M") as started:
        yield started


def client_of(service, key="none"):
    url = "http://{}:{}/v1".format(*service.address)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=DEADLINE)


def chat(service, messages=HELLO, **fields):
    fields = {"model": "small", "temperature": 0, "max_completion_tokens": 10} | fields
    return client_of(service).chat.completions.create(messages=messages, **fields)


def begin_stream(service, body=ENDLESS):
    text = json.dumps(body).encode()
    connection = service.begin(len(text), CHAT)
    connection.sendall(text)
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def test_a_reply_with_usage_and_log_probabilities(service, small):
    assert [model.id for model in client_of(service).models.list()] == ["small"]
    reply = chat(service, logprobs=True, top_logprobs=3)
    [choice], prompt = reply.choices, small.ids(HELLO)
    assert (choice.message.content, choice.finish_reason) == (small.reply(HELLO, 10), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 10)
    logits = small.model.logits([prompt + small.model.greedy(prompt, 9)])[0, len(prompt) - 1 :]
    expected = -np.sort(np.log(np.exp(logits).sum(1, keepdims=True)) - logits)[:, :3]
    rows = choice.logprobs.content
    np.testing.assert_allclose([row.logprob for row in rows], expected[:, 0], atol=0.01)
    others = [[other.logprob for other in row.top_logprobs] for row in rows]
    np.testing.assert_allclose(others, expected, atol=0.01)
    spelt = bytes(byte for row in rows for byte in row.bytes)
    assert spelt.decode(errors="replace") == choice.message.content

    # The client's own message object goes back as it is.
    later = [*HELLO, choice.message, {"role": "user", "content": [{"type": "text", "text": "So?"}]}]
    plain = [*HELLO, {"role": "assistant", "content": choice.message.content}, user("So?")]
    assert chat(service, later).choices[0].message.content == small.reply(plain, 10)


def test_streaming_stop_strings_and_end_tokens(service, small):
    whole = small.reply(HELLO, 10)
    stop = whole[4:7]
    *chunks, last = chat(service, stream=True, stop=[stop], stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.partition(stop)[0]
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.prompt_tokens) == ([], len(small.ids(HELLO)))
    [ended] = chat(service, logit_bias={"1": 100}).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_completions_of_several_prompts_and_seeds(service, small):
    complete, prompts = client_of(service).completions.create, ["The kettle", "Съешь"]
    expected = [small.reply(prompt, 16) for prompt in prompts]
    for given in prompts, [small.ids(prompt) for prompt in prompts]:
        reply = complete(model="small", prompt=given, temperature=0, logprobs=1)
        assert [choice.text for choice in reply.choices] == expected
        assert len(reply.choices[0].logprobs.token_logprobs) == 16
    drawn = [
        [c.text for c in complete(model="small", prompt="The", n=3, seed=seed).choices]
        for seed in (7, 7, -8)
    ]
    assert drawn[0] == drawn[1] != drawn[2]
    assert len(set(drawn[0])) == 3


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format.type"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort"),
        ({"messages": [{"role": "tool", "content": "4"}]}, 400, "messages[0].role"),
        ({"messages": [user([{"type": "image_url"}])]}, 400, "messages[0].content[0].type"),
        ({"messages": [user("\ud800")]}, 400, "messages"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"max_tokens": 1 << 17}, 400, "messages"),
        ({"max_tokens": 1 << 64}, 400, "max_tokens"),
        ({"top_k": 1 << 64}, 400, "top_k"),
        ({"repetition_penalty": 1e-9}, 400, "repetition_penalty"),
        ({"logit_bias": {"100000": 1}}, 400, "logit_bias"),
        ({"\ud800": 1}, 400, None),
        ({"n": 25}, 400, "n"),
        ({"model": "another"}, 404, "model"),
        ({"user": "x" * (1 << 20)}, 413, None),
    ],
    ids=range(18),
)
def test_what_cannot_be_honoured_is_named(service, fields, code, param):
    error = service.call("POST", CHAT, json.dumps({"messages": HELLO} | fields))
    assert error.code == code
    assert (error.json["error"]["param"] or "").startswith(param or "")


def test_what_is_too_long_for_the_cache_or_the_context_has_a_code(small):
    with serving(small.gguf, api="openai", cache_tokens=64) as service:
        for max_tokens, cause in (1000, "the cache"), (1 << 17, "context"):
            body = {"messages": HELLO, "max_tokens": max_tokens}
            error = service.call("POST", CHAT, body).json["error"]
            assert cause in error["message"] and error["code"] == "context_length_exceeded"


def test_other_bad_requests_and_web_pages(service):
    for body in ["{", "[]", "[" * 100_000, '{"n": 1, "n": 2}', b"\xff"]:
        assert service.call("POST", CHAT, body).code == 400
    assert service.call("POST", "/v1/embeddings", {"input": "a"}).code == 400
    assert service.get("/v1/images").json["error"]["type"] == "invalid_request_error"
    for headers in FROM_PAGES:
        assert service.get("/v1/models", headers).code == 403
    for host in OWN_HOSTS:
        assert service.get("/v1/models", {"Host": host, "Origin": f"http://{host}"}).code == 200


def test_clients_that_leave_free_their_pages_and_disturb_no_other(service, small):
    prompts = [[user("The kettle " * (i % 5) + str(i))] for i in range(12)]
    leaving = [begin_stream(service) for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        replies = [threads.submit(chat, service, p, max_completion_tokens=4) for p in prompts]
        for connection in leaving:
            connection.close()
        texts = [reply.result().choices[0].message.content for reply in replies]
    assert texts == [small.reply(prompt, 4) for prompt in prompts]
    waited = "meshc_pages_in_use{", "meshc_running{", "meshc_queued_requests{"
    wait_until(lambda: not any(map(service.metric, waited)))
    assert service.metric("meshc_generated_tokens_total") >= 48


def test_a_token_limits_restarts_and_draining(small, tmp_path):
    result = meshc("serve", small.gguf, api="openai", host="0.0.0.0", status=2)
    assert "needs a bearer token" in error_of(result)
    (tmp_path / "token").write_text("secret\n")
    key = {"Authorization": "Bearer secret"}
    options = {"token_file": tmp_path / "token", "max_queue": 1, "idle_timeout": 2}
    with serving(small.folder, api="openai", **options) as service:
        with pytest.raises(openai.AuthenticationError):
            client_of(service).models.list()
        assert service.get("/health").code == 200
        silent, create = service.connect(), client_of(service, "secret").chat.completions.create
        stream = create(model="small", messages=HELLO, stream=True, extra_body={"ignore_eos": True})
        assert service.call("POST", CHAT, {"messages": HELLO}, key).code == 429
        os.kill(service.ranks()[-1], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="ranks were lost"):
            list(stream)
        body = {"messages": HELLO, "max_tokens": 10, "temperature": 0}
        wait_until(lambda: service.call("POST", CHAT, body, key).code == 200)
        assert b'meshc_restarts_total{model="small"} 1.0' in service.get("/metrics", key).body
        assert silent.recv(1) == b""

        text, connection = json.dumps(body), service.connect()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
        connection.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n".encode())
        wait_until(lambda: b'requests{model="small"} 1.0' in service.get("/metrics", key).body)
        service.process.send_signal(signal.SIGTERM)
        wait_until(lambda: service.get("/health").code == 503)
        connection.sendall(text.encode())
        assert reply_on(connection).json["choices"][0]["message"]["content"] == small.reply(
            HELLO, 10
        )
        assert service.process.wait(DEADLINE) == 0


def test_a_request_on_stuck_ranks_is_not_blamed(small):
    with serving(small.gguf, api="openai", request_timeout=2) as service:
        os.kill(service.ranks()[-1], signal.SIGSTOP)
        assert service.call("POST", CHAT, {"messages": HELLO}).code == 503


def test_stuck_ranks_of_an_encoder_do_not_start_again_on_another_model(tmp_path):
    encoder = SmallEncoder(tmp_path / "encoder")
    with serving(encoder.folder, api="openai", request_timeout=2) as service:
        os.utime(encoder.folder / "onnx" / "model.onnx", (0, 0))
        os.kill(service.ranks()[-1], signal.SIGSTOP)
        body = {"input": ["The kettle"] * 2000}
        assert service.call("POST", "/v1/embeddings", body).code == 503
        wait_until(lambda: service.metric("meshc_restarts_total") >= 2)
        assert service.get("/health").code == 503


def test_embeddings_are_merged_and_a_bad_request_fails_alone(tmp_path):
    encoder = SmallEncoder(tmp_path / "encoder")
    texts = [f"The kettle {'x' * (i % 7)} {i}" for i in range(48)]
    with serving(encoder.folder, api="openai") as service:
        create = client_of(service).embeddings.create
        reply = create(model="encoder", input=texts[:3])
        vectors = [row.embedding for row in reply.data]
        np.testing.assert_allclose(vectors, encoder.vectors(texts[:3]), atol=1e-5)
        assert reply.usage.prompt_tokens == sum(len(encoder.tokenizer.encode(t)) for t in texts[:3])
        with pytest.raises(
            openai.BadRequestError, match=r"input\[1\] is longer than the model's 24"
        ):
            create(model="encoder", input=["a", "a b " * 20])

        # The rank is stopped meanwhile, so that all but the first wait together.
        inputs = [*texts[:20], "<lacking>", *texts[20:]]
        os.kill(rank := service.ranks()[-1], signal.SIGSTOP)
        with concurrent.futures.ThreadPoolExecutor(len(inputs)) as threads:
            ask = lambda x: service.call("POST", "/v1/embeddings", {"input": x})  # noqa: E731
            replies = threads.map(ask, inputs)
            wait_until(lambda: service.metric("meshc_queued_requests{") == len(inputs))
            os.kill(rank, signal.SIGCONT)
            replies = list(replies)
        assert replies.pop(20).code == 500
        vectors = [reply.json["data"][0]["embedding"] for reply in replies]
        np.testing.assert_allclose(vectors, encoder.vectors(texts), atol=1e-5)
        assert wait_until(lambda: service.metric("meshc_merged_requests_total") > 20)
