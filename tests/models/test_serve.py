"""`despina serve`, as the `openai` client sees it. The model is small and random, with a real tokenizer."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
import torch
import transformers

import despina
from despina import models
from despina.models.serving import requests
from despina.models.serving import server as serving

CONTEXT = 200
QUESTIONS = ["Why is the sky blue?", "Name a fruit.", "Count to ten, slowly and with feeling, in French.", "Hi"]


def chat(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def folder(small, smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small(vocab_size=49152, initializer_range=0.2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(smollm).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def greedy(folder, rounded):
    """transformers' own answer to a question alone."""
    model = rounded(transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), "fp8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def answer(question, count):
        inputs = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            return tokenizer.decode(model.generate(**inputs, max_new_tokens=count)[0, -count:])

    return answer


@pytest.fixture(scope="module")
def client(folder):
    options = f"--weights fp8 --device cpu --port 0 --context {CONTEXT} --cache-share 0.05".split()
    paths = os.pathsep.join([os.path.dirname(despina.__path__[0]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "despina", "serve", folder, *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": paths}
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())[0]
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120, http_client=direct)
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            process.wait(60)
        finally:
            process.kill()


@pytest.fixture
def ask(client, folder):
    def ask(question, max_tokens=8, temperature=0, **options):
        given = {"max_tokens": max_tokens, "temperature": temperature, **options}
        return client.chat.completions.create(model=str(folder), messages=chat(question), **given)

    return ask


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def test_concurrent_answers_are_each_what_transformers_gives_alone(ask, greedy):
    def one(number):
        question, streamed = QUESTIONS[number // 2], number % 2 == 1
        # Clients that happen to choose one id must not get each other's tokens.
        answer = ask(question, stream=streamed, extra_headers={"x-request-id": "same"})
        return text_of(answer) if streamed else answer.choices[0].message.content

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(one, range(8)))
    assert answers[0::2] == answers[1::2] == [greedy(question, 8) for question in QUESTIONS]


def test_a_request_joins_one_in_flight_and_bad_ones_harm_neither(client, ask, greedy, folder):
    stream = ask(QUESTIONS[0], 60, stream=True)
    pieces = [next(stream), next(stream)]
    assert ask(QUESTIONS[1], 2).choices[0].message.content == greedy(QUESTIONS[1], 2)
    good = {"model": str(folder), "messages": chat("Hi")}
    changes = [
        {"messages": []},
        {"messages": "Hi"},
        {"messages": [{"content": "Hi"}]},
        {"messages": chat(7)},
        {"messages": chat("\ud800")},
        {"messages": chat("word " * CONTEXT)},
        {"messages": chat([{"type": "image_url", "image_url": {"url": "data:,"}}])},
        {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
        {"model": "another"},
        {"max_tokens": 0},
        {"max_tokens": "many"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 2},
        {"n": 2},
        {"seed": 1, "temperature": 1},
        {"tools": [{"type": "function", "function": {"name": "unknown_to_the_template"}}]},
        {"stop": [""]},
        {"generation_config": "{}"},
    ]
    bodies = [("/v1/chat/completions", json.dumps(good | change)) for change in changes]
    bodies += [("/v1/chat/completions", text) for text in ("", "{", "[]", "{}")]
    bodies += [("/v1/completions", json.dumps({"prompt": prompt})) for prompt in ("", [1, 2], None)]
    bodies += [("/load_model", json.dumps(good)), ("/reset", "{}")]
    for path, body in bodies:
        with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as raw:
            raw.request("POST", path, body, {"content-type": "application/json"})
            assert 400 <= raw.getresponse().status < 500, body
    assert text_of([*pieces, *stream]) == greedy(QUESTIONS[0], 60)


def test_each_request_has_its_own_sampling(ask, greedy):
    def answers(**options):
        return {ask(QUESTIONS[1], **options).choices[0].message.content for _ in range(2)}

    assert len(answers(temperature=2)) == 2
    for options in ({"seed": 1}, {"temperature": 1e-30}, {"temperature": 2, "top_p": 0}):
        assert answers(**options) == {greedy(QUESTIONS[1], 8)}
    assert len(answers(temperature=2, extra_body={"top_k": 10**30})) == 2


def test_an_answer_ends_at_its_limit_the_context_or_a_stop_string(ask, greedy):
    assert len(text_of(ask("Hi", 1, stream=True))) > 0
    answer = ask("word " * (CONTEXT - 40), 10**12)
    assert answer.usage.total_tokens == CONTEXT and answer.choices[0].finish_reason == "length"
    whole, start = greedy("Hi", 8), len(greedy("Hi", 3)) - 1
    stop = whole[start : len(greedy("Hi", 5)) - 1]
    assert ask("Hi", stop=stop).choices[0].message.content == whole[:start]
    chunks = list(ask("Hi", stop=["never", stop], stream=True))
    assert text_of(chunks) == whole[:start] and chunks[-1].choices[0].finish_reason == "stop"
    assert text_of(ask("Hi", stop=whole[-3:] + "!", stream=True)) == whole


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_the_list_of_models_and_a_client_that_leaves(client, ask, folder):
    with contextlib.closing(ask("Hi", 150, stream=True)) as stream:
        next(stream)
    assert [model.id for model in client.models.list()] == [str(folder)]
    options = {"model": str(folder), "prompt": "Once upon", "max_tokens": 5, "temperature": 0}
    whole = client.completions.create(**options)
    streamed = "".join(
        chunk.choices[0].text for chunk in client.completions.create(stream=True, **options) if chunk.choices
    )
    assert whole.usage.completion_tokens == 5 and whole.choices[0].text == streamed


def test_every_field_of_a_message_reaches_the_template():
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    message = {"role": "assistant", "name": "Ada", "content": "Adding.", "tool_calls": [call], "refusal": None}
    given = requests.Chat.model_validate({"messages": [message]}).content()["messages"]
    (got,) = serving._ChatHandler.get_processor_inputs_from_messages(given, None)
    assert (got["name"], got["content"], got["tool_calls"][0]["function"]["arguments"]) == ("Ada", "Adding.", {"a": 1})


def test_a_port_in_use_and_too_long_a_context_are_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(models.ModelError, match="cannot listen"):
        serving.serve(str(folder), port=taken.getsockname()[1], device="cpu")
    with pytest.raises(models.ModelError, match="more than the 512"):
        serving.serve(str(folder), port=0, device="cpu", context=513)
