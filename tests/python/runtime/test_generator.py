"""meshc.Generator, against NumPy."""

import concurrent.futures
import os
import random
import signal
import time

import numpy as np
import pytest

from encoder_decoders import Reference, decoder, encoder
from harness import DEADLINE, SHARED_MACHINE, wait_until
from language_models import random_model, softmax
from staged import NEEDS_OWN_PROCESS, import_staged, is_rank, processes_on, run_in_own_process

MODEL = random_model(max_position_embeddings=1 << 17)
VOCABULARY = MODEL["vocab_size"]
ROUNDING = 0.02  # Of logits, by a cache in 16 bits.

if NEEDS_OWN_PROCESS:

    def test_again_with_the_sanitizers_runtime():
        run_in_own_process(__file__)


@pytest.fixture(scope="module")
def meshc():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SHARED_MACHINE.items():
            patch.setenv(name, value)
        yield import_staged()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.save_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def generator(meshc, folder):
    with meshc.Generator(folder, threads=1) as shared:
        yield shared


def assert_logprobs(prompt, tokens):
    """They are those of the sequence alone."""
    logits = MODEL.logits([[*prompt, *tokens]])[0, len(prompt) - 1 : -1]
    expected = np.log(softmax(logits))[np.arange(len(tokens)), np.int64(tokens)]
    np.testing.assert_allclose([token.logprob for token in tokens], expected, atol=ROUNDING)


def test_tokens_and_what_comes_with_them(generator):
    prompts = [[5, 17, 3], np.arange(40)]
    expected = [MODEL.greedy(prompt, 6) for prompt in prompts]
    assert generator.generate(prompts, max_tokens=6) == expected
    stream = generator.stream(prompts[1], logprobs=3, end_tokens=[expected[1][2]])
    tokens = [next(stream), next(stream)]
    assert (stream.finish_reason, stream.cached_tokens) == (None, 32)
    tokens.append(next(stream))
    assert (stream.finish_reason, tokens, list(stream)) == ("end", expected[1][:3], [])
    assert_logprobs(prompts[1], tokens)
    assert all(len(t.alternatives) == 3 and t.alternatives[0] == (t, t.logprob) for t in tokens)
    assert (generator.vocabulary_size, generator.end_tokens) == (VOCABULARY, ())


def test_seeds(generator):
    first, again, other, fresh, fresh_again = (
        generator.generate([[1]], max_tokens=12, temperature=2, seed=seed)
        for seed in (1, 1, 2**63 - 1, None, None)
    )
    assert first == again != other
    assert fresh != fresh_again


def test_a_second_turn_computes_only_what_is_new(generator):
    prompt = [token * 11 % VOCABULARY for token in range(2000)]
    (reply,) = generator.generate([prompt], max_tokens=50)
    before = generator.counters().computed_tokens
    stream = generator.stream([*prompt, *reply, 1, 2, 3], max_tokens=1)
    assert len(list(stream)) == 1
    assert (stream.cached_tokens, stream.finish_reason) == (2048, "length")
    assert generator.counters().computed_tokens - before == 5


def test_the_cache_of_prefixes_stops_growing(generator):
    prompts = [[first, *range(200)] for first in range(100)]
    for prompt in prompts:
        generator.generate([prompt], max_tokens=1)
    assert generator.counters().pages_cached in range(500, 513)
    streams = [generator.stream(prompt, max_tokens=1) for prompt in (prompts[-1], prompts[0])]
    assert [(len(list(s)), s.cached_tokens) for s in streams] == [(1, 192), (1, 0)]


def test_refusals_come_at_once_and_leave_nothing(meshc, generator):
    for prompt, settings, error, message in [
        ([], {}, meshc.RefusedError, "no token"),
        ([-1], {}, meshc.RefusedError, "id -1"),
        ([1], {"encoder_inputs": {"input_ids": [1]}}, meshc.UsageError, "has an encoder"),
        ([1], {"max_tokens": generator.context_length}, meshc.RefusedError, "context length"),
        ([1], {"logit_bias": {1: np.nan}}, meshc.RefusedError, "logit_bias"),
        ([1.5], {}, meshc.UsageError, "whole numbers"),
        (7, {}, meshc.UsageError, "whole numbers"),
        ([1], {"temperature": np.nan}, meshc.UsageError, "temperature must be"),
        ([1], {"top_p": "1"}, meshc.UsageError, "top_p must be a number"),
        ([1], {"logprobs": 10**9}, meshc.UsageError, "from 0 to 20"),
        ([1], {"max_tokens": 0}, meshc.UsageError, "max_tokens must be"),
        ([1], {"top": 1}, meshc.UsageError, "'top' is no setting"),
        ([1], {"my_penalty": 1}, meshc.UsageError, "'my_penalty' is no setting"),
    ]:
        with pytest.raises(error, match=message):
            generator.generate([[2], prompt], **settings)
    counters = generator.counters()
    assert (counters.running, counters.waiting, counters.pages_in_use) == (0, 0, 0)


def test_options_that_cannot_act(meshc, folder):
    with pytest.raises(meshc.UsageError, match="--output is no option of a Generator"):
        meshc.Generator(folder, options=["--output", "logits"])
    with pytest.raises(meshc.UsageError, match="options of a Generator"):
        meshc.InferenceSession(folder, options=["--draft", "lookup"])


def test_the_memory_limit_bounds_the_context(meshc, folder):
    with meshc.Generator(folder, threads=1, options=["--memory-limit", "8M"]) as small:
        page_bytes = 32 * 2 * 2 * 2 * 16 * 2  # Keys and values, by layers, heads and elements.
        assert 1 << 20 < small.counters().pages * page_bytes < 8 << 20
        with pytest.raises(meshc.RefusedError, match="raise --memory-limit"):
            small.stream([1], max_tokens=small.context_length)
        settings = {"top_k": 100, "logprobs": 20, "repetition_penalty": 1.1, "max_tokens": 3}
        for tokens in small.generate([range(20)] * 64, **settings)[::20]:
            assert_logprobs(range(20), tokens)


def test_a_draft_shares_the_memory_limit(meshc, folder):
    """The model is its own draft, so each byte is needed twice."""

    def pages(limit, draft=None):
        with meshc.Generator(
            folder, threads=1, draft=draft, options=["--memory-limit", limit]
        ) as g:
            return g.counters().pages

    alone = pages(4 << 20)
    assert pages(8 << 20, folder) == alone
    held = (4 << 20) - alone * 3 * 4096  # A page of 8 KiB takes three blocks.
    with pytest.raises(meshc.RefusedError, match="use a smaller draft"):
        pages(held * 3 // 2, folder)


def test_closing_or_dropping_a_stream_cancels_it(generator):
    closed, dropped = generator.stream([1]), generator.stream([2])
    next(closed), next(dropped)
    assert generator.counters().running == 2
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(list, closed)
        closed.close()
        assert len(reading.result(DEADLINE)) < generator.context_length - 2
    del dropped
    counters = generator.counters()
    assert (closed.finish_reason, counters.running, counters.pages_in_use) == ("cancelled", 0, 0)


def test_a_warm_generator_lowers_nothing(generator):
    def warm_counters():
        time.sleep(0.1)  # It lowers only while no request comes.
        counters = generator.counters()
        return counters if counters.is_warm else None

    before = wait_until(warm_counters)
    for count, length in (1, 333), (3, 20), (7, 1), (20, 9), (40, 5), (100, 40):
        generator.generate([[first] * length for first in range(count)], max_tokens=20)
    assert generator.counters().loading_ms == before.loading_ms > 0


def test_a_draft_saves_steps(meshc, folder, generator):
    """The model is its own draft, so that each guess is right even when tokens are sampled."""
    settings = {"max_tokens": 100, "temperature": 0.9, "seed": 4, "frequency_penalty": 0.5}
    with meshc.Generator(folder, draft=folder, threads=1) as drafting:
        (tokens,) = drafting.generate([range(50)], logprobs=0, **settings)
        counters = drafting.counters()
    assert_logprobs(range(50), tokens)
    assert tokens[:20] == generator.generate([range(50)], **settings)[0][:20]
    assert counters.steps < 20
    assert counters.drafted_tokens - 8 < counters.accepted_tokens > 80


@pytest.mark.parametrize(
    ("options", "draft"),
    [
        ({}, "model"),
        ({"ranks": 2, "split": "pipeline"}, "lookup"),
        ({"ranks": 2, "split": "tensor"}, None),
    ],
)
def test_random_schedules_in_a_small_pool(meshc, folder, options, draft):
    stems = np.random.default_rng(0).integers(VOCABULARY, size=(2, 150)).tolist()

    def client(seed):
        rng, history, results = random.Random(seed), [], []
        for _ in range(6):
            stem = history if len(history) < 150 and rng.random() < 0.5 else rng.choice(stems)
            prompt = stem[: rng.choice([0, 32, 64, 97, 150])] + rng.choices(
                range(3), k=rng.randint(1, 4)
            )
            count, taken = rng.choice([(1, 1), (40, 40), (90, 90), (90, 0), (90, 10)])
            sampling = rng.choice([{}, {"temperature": 1}, {"logit_bias": {4: 9, 5: 9}}])
            with pooled.stream(prompt, max_tokens=count, logprobs=0, **sampling) as stream:
                tokens = [next(stream) for _ in range(taken)]
            assert stream.finish_reason == ("length" if taken == count else "cancelled")
            history = prompt + tokens
            results.append((prompt, tokens))
        return results

    draft = folder if draft == "model" else draft
    words = ["--cache-tokens", 256]
    with (
        concurrent.futures.ThreadPoolExecutor(6) as threads,
        meshc.Generator(folder, threads=1, draft=draft, options=words, **options) as pooled,
    ):
        results = list(threads.map(client, range(6), timeout=DEADLINE))
        # Each of these starts in one page, and ends in five.
        results.append(
            zip([[1], [2]], pooled.generate([[1], [2]], max_tokens=150, logprobs=0), strict=True)
        )
        counters = pooled.counters()
    for prompt, tokens in (pair for each in results for pair in each):
        assert_logprobs(prompt, tokens)
    assert (pooled.context_length, counters.pages, counters.pages_in_use) == (256, 8, 0)
    assert counters.preemptions > 0 and counters.cached_tokens > 0
    assert (counters.accepted_tokens > 0) == bool(draft)


def test_ranks_that_die_start_again(meshc, tmp_path):
    folder = MODEL.save_folder(tmp_path / "model")
    with meshc.Generator(folder, ranks=2, split="tensor") as doomed:
        streams = [doomed.stream([1]), doomed.stream([2])]
        victim = max(pid for pid, entry in processes_on(folder).items() if is_rank(entry))
        os.kill(victim, signal.SIGKILL)
        for stream in streams:
            with pytest.raises(meshc.RanksLostError):
                list(stream)
        assert not doomed.is_up
        assert doomed.generate([[1]], max_tokens=3) == [MODEL.greedy([1], 3)]
        left_open = doomed.stream([1])
    with pytest.raises(meshc.UsageError, match="closed"):
        list(left_open)
    with pytest.raises(meshc.UsageError, match="closed"):
        doomed.stream([1])
    assert not processes_on(folder)


def test_each_prompt_has_its_own_encoder_inputs(meshc, tmp_path):
    paths = tmp_path / "encoder.onnx", tmp_path / "decoder.onnx"
    for path, model in zip(paths, (encoder(), decoder()), strict=True):
        path.write_bytes(model.SerializeToString())
    inputs = [
        {"input_ids": np.arange(40)[None]},
        {"input_ids": np.array([[7, 8, 9]]), "attention_mask": np.array([[1, 1, 0]])},
    ]
    expected = [Reference(*paths).greedy(own, [0], 8)[0] for own in inputs]
    with meshc.Generator(paths[1], encoder=paths[0], threads=1) as pair:
        assert pair.generate([[0], [0]], encoder_inputs=inputs, max_tokens=8) == expected
        stream = pair.stream([0], encoder_inputs={"input_ids": list(range(40))}, max_tokens=8)
        assert list(stream) == expected[0]
        with pytest.raises(meshc.RefusedError, match='"input_ids" is missing'):
            pair.stream([0])
        with pytest.raises(meshc.UsageError, match="1 prompts, but 2 encoder_inputs"):
            pair.generate([[0]], encoder_inputs=inputs)
        assert pair.counters().pages_in_use == 0


def test_a_draft_may_be_named_lookup(meshc, folder, tmp_path, monkeypatch):
    random_model(vocab_size=100).save_folder(tmp_path / "lookup")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(meshc.RefusedError, match="a draft needs the same tokenizer"):
        meshc.Generator(folder, threads=1, draft="./lookup")
