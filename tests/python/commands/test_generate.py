"""`meshc generate` against ONNX Runtime."""

import collections
import json
import random
import re

import numpy as np
import pytest

from decoders import POSITIONS, VOCABULARY, Reference, decoder, greedy_tokens, ints
from harness import (
    MESHC,
    SYNC_SENDS,
    Graph,
    error_of,
    finish,
    launcher_is_hydra,
    meshc,
    save_model,
    start,
)

PROMPT = [5, 17, 3, 88, 41]
SLOW = "each run is lowered anew"


@pytest.fixture
def generate(tmp_path):
    def run(model, prompt=PROMPT, max_tokens=12, **options):
        path = tmp_path / "prompt.txt"
        path.write_text(prompt if isinstance(prompt, str) else json.dumps(prompt))
        model = save_model(model, tmp_path)
        return meshc("generate", model, prompt_ids=path, max_tokens=max_tokens, **options)

    return run


def tokens_of(result):
    return [int(line) for line in result.stdout.splitlines()]


def assert_greedy(generate, model, prompt=PROMPT, count=30, notice=None, **options):
    result = generate(model, prompt, count, **options)
    expected = greedy_tokens(model, prompt, count)
    assert len(set(expected)) > 3, "so few tokens would hide a fault"
    assert tokens_of(result) == expected
    notices = [
        line for line in result.stderr.splitlines() if "note:" in line and "core" not in line
    ]
    assert [notice in line for line in notices] == [True] if notice else not notices, notices


STYLES = {
    "plain": {},
    "grouped heads": {"kv_heads": 2, "positions": "shape"},
    "one key head": {"kv_heads": 1, "positions": "sum"},
    "two masks": {"masking": "where", "positions": "shape"},
    "merged": {"cache": "merged", "positions": "shape"},
    "single tokens": {"cache": "single"},
    "window": {"window": 9},
    "changes at a length": {"rescale_after": 15},
}


@pytest.mark.parametrize("style", STYLES)
def test_one_lowering_serves_many_lengths(generate, style):
    assert_greedy(generate, decoder(**STYLES[style]))


@pytest.mark.parametrize(
    ("style", "n", "split"),
    [
        ("plain", 2, "tensor"),
        ("plain", 3, "pipeline"),
        ("grouped heads", 3, "tensor"),
        ("grouped heads", 4, "pipeline=2,tensor=2"),
        ("one key head", 2, "tensor"),
        ("two masks", 3, "tensor"),
        ("merged", 2, "pipeline"),
        ("changes at a length", 2, "data"),
    ],
)
def test_splits(generate, style, n, split):
    assert_greedy(generate, decoder(**STYLES[style]), n=n, split=split, env=SYNC_SENDS)


@pytest.mark.parametrize("options", [{"threads": 2}, {"n": 2, "split": "tensor"}])
def test_a_prompt_of_many_pages(generate, options):
    prompt = [token % VOCABULARY for token in range(250)]
    assert_greedy(generate, decoder(positions="shape"), prompt, 12, **options)


@pytest.mark.parametrize("options", [{}, {"n": 2, "split": "tensor"}])
def test_a_cache_that_is_cut_short_is_right(generate, options):
    assert_greedy(generate, decoder(trim=12), [7], notice=SLOW, **options)


@pytest.mark.parametrize(
    ("style", "options"),
    [({"bias": "distance and key"}, {}), ({"soften_after": 12}, {"n": 3, "split": "pipeline"})],
)
def test_other_uses_of_the_length_are_slow_but_right(generate, style, options):
    assert_greedy(generate, decoder(**style), count=20, notice=SLOW, **options)


def test_a_model_without_a_cache(generate):
    assert_greedy(generate, decoder(cache="none"), count=10, notice="runs the whole text", n=2)


def test_a_plan(generate, tmp_path):
    model, plan = decoder(), tmp_path / "decoder.plan"
    dims = ["batch=2", "length=3", "past=4", "total=7"]
    meshc("compile", save_model(model, tmp_path), o=plan, n=2, split="tensor", dim=dims)
    result = generate(plan)
    assert tokens_of(result) == greedy_tokens(model, PROMPT, 12)
    assert SLOW not in result.stderr


def test_random_decoders(generate):
    rng = random.Random(3)
    for _ in range(12):
        kv_heads = rng.choice([1, 2, 3])
        model = decoder(
            layers=rng.randint(1, 3),
            heads=kv_heads * rng.randint(1, 2),
            kv_heads=kv_heads,
            positions=rng.choice(["input", "shape", "sum"]),
            masking=rng.choice(["add", "where"]),
            cache=rng.choice(["past", "merged", "single"]),
            window=rng.choice([0, 3, 8]),
            rescale_after=rng.choice([0, 8]),
        )
        prompt = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 9))]
        assert_greedy(generate, model, prompt, 20)


def test_a_16_bit_cache(generate):
    """Rounding may decide between near ties, so each token need only be nearly the best."""
    result = generate(decoder(dtype=np.float16, kv_heads=2), max_tokens=20)
    reference, tokens = Reference(decoder(kv_heads=2)), list(PROMPT)
    assert len(tokens_of(result)) == 20
    assert SLOW not in result.stderr
    for token in tokens_of(result):
        logits = reference.logits_after(tokens)
        assert logits[token] > logits.max() - 0.05
        tokens.append(token)


def bytes_sent(generate, tmp_path, model, length, count, split):
    """By Open MPI's own count, of messages and collectives alike."""
    prefix = tmp_path / f"traffic-{length}-{count}"
    settings = {"enable": 1, "enable_output": 3, "filename": prefix}
    env = {f"OMPI_MCA_pml_monitoring_{key}": str(value) for key, value in settings.items()}
    env["OMPI_MCA_pml"] = "ob1,monitoring"
    generate(model, [1] * length, count, n=2, split=split, env=env, peer_timeout=3600)
    text = "".join(path.read_text() for path in tmp_path.glob(f"{prefix.name}.*"))
    return sum(int(count) for count in re.findall(r"^[EI]\t\d+\t\d+\t(\d+) bytes", text, re.M))


@pytest.mark.skipif(launcher_is_hydra(), reason="MPICH does not count the bytes that it sends")
@pytest.mark.parametrize(
    ("split", "quirk", "first"),
    [("tensor", "", 2), ("pipeline", "", 2), ("tensor", "positions restart", 1)],
)
@pytest.mark.unsanitized
def test_bytes_per_token_do_not_grow_with_the_context(generate, tmp_path, split, quirk, first):
    """The first token is the prompt's. So a carried cache that moved after it would count too."""
    model = decoder(heads=8, kv_heads=8, layers=3, quirk=quirk)
    short, long = (
        bytes_sent(generate, tmp_path, model, length, first + 40, split)
        - bytes_sent(generate, tmp_path, model, length, first, split)
        for length in (4, 400)
    )
    assert short > 40 * VOCABULARY
    assert abs(long - short) < 0.01 * short


def fixed_logits(logits):
    """Gives the same logits after any text, and carries a count that does not grow."""
    g = Graph()
    ids = g.input(ints(), "input_ids", [1, "length"])
    g.Gather(np.tile(np.float32(logits), (len(logits), 1)), ids, results=["logits"])
    g.Add(g.input(ints(0), "count"), ints(1), results=["counted"])
    g.output("counted", "logits")
    return g.model()


CHANCES = np.array([0.05, 0.5, 0.15, 0.3])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_p": 0.7}, CHANCES * [0, 1, 0, 1]),
        ({"top_p": 0.9, "temperature": 2}, CHANCES**0.5),
        ({"top_p": 0.85, "temperature": 2}, CHANCES**0.5 * [0, 1, 1, 1]),
        ({"top_p": 0.01}, np.array([0, 1, 0, 0])),
        ({"temperature": 0, "top_p": 0.9}, np.array([0, 1, 0, 0])),
    ],
)
def test_tokens_come_with_their_probabilities(generate, options, weights):
    n, model = 4000, fixed_logits(np.log(CHANCES))
    counts = collections.Counter(
        tokens_of(generate(model, [0], n, carry="counted=count", **options))
    )
    for token, p in enumerate(weights / weights.sum()):
        assert abs(counts[token] - n * p) <= 4 * (n * p * (1 - p)) ** 0.5


def test_the_seed_decides_the_tokens_on_any_ranks(generate):
    model = decoder()
    first, again, other = (
        tokens_of(generate(model, temperature=1.5, top_p=0.95, **options))
        for options in ({"seed": 1}, {"seed": 1, "n": 2, "split": "tensor"}, {"seed": 2})
    )
    assert first == again != other


def test_an_end_token_is_the_last(generate):
    model = decoder()
    expected = greedy_tokens(model, PROMPT, 12)
    end = expected.index(expected[5])
    result = generate(model, end_token=[1000, expected[5]], json=True)
    assert [json.loads(line)["token"] for line in result.stdout.splitlines()] == expected[: end + 1]


@pytest.mark.parametrize("n", [1, 2])
def test_tokens_stream_until_nobody_reads(tmp_path, n):
    np.save(tmp_path / "prompt.npy", np.int32([[0]]))
    model = save_model(fixed_logits([0, 1]), tmp_path)
    words = ["--prompt-ids", tmp_path / "prompt.npy", "--max-tokens", 10**6, "-n", n]
    process = start([MESHC, "generate", model, "--carry", "counted=count", *words])
    assert process.stdout.readline() == "1\n"
    process.stdout.close()
    process.stdout = None
    assert finish(process).returncode != 0


def test_a_text_that_outgrows_the_model_keeps_its_tokens(generate):
    model, prompt = decoder(layers=1), [1] * (POSITIONS - 3)
    result = generate(model, prompt, 10, status=3, n=2)
    assert tokens_of(result) == greedy_tokens(model, prompt, 4)
    assert f"{POSITIONS} positions" in error_of(result)


@pytest.mark.parametrize(
    ("prompt", "options", "status", "message"),
    [
        ("", {}, 1, "holds no token"),
        ("1 2\n3 four", {}, 1, "prompt.txt:2:3: expected token ids"),
        ("1 -2", {}, 1, "prompt.txt:1:3"),
        ("1.5", {}, 1, "prompt.txt:1:1"),
        ("9" * 30, {}, 1, "expected token ids"),
        ("[[1], [2]]", {}, 1, "give one prompt"),
        ("97", {}, 1, "97"),
        ("1", {"top_p": 1.5}, 2, "at most 1"),
        ("1", {"end_token": "x"}, 2, "--end-token x"),
        ("1", {"max_tokens": None}, 2, "missing --max-tokens"),
        ("1", {"carry": "present.0*=past_key_values.0*"}, 1, "past_key_values.1.key"),
    ],
)
def test_refusals(generate, prompt, options, status, message):
    assert message in error_of(generate(decoder(), prompt, status=status, **options))


def test_nan_is_no_token(generate):
    result = generate(fixed_logits([0, np.nan, 1]), [0], carry="counted=count", status=3)
    assert "NaN" in error_of(result)


@pytest.mark.full
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["gpt2_past", "llama_past"])
def test_exports(generate, exported, subtests, name, exporter):
    model = exported(name, exporter) / "model.onnx"
    for n, split in [(1, "auto"), (2, "tensor"), (2, "pipeline"), (3, "tensor"), (3, "pipeline")]:
        with subtests.test(n=n, split=split):
            assert_greedy(generate, model, n=n, split=split)


@pytest.mark.full
def test_the_published_gpt2(generate, exported):
    model = exported("gpt2_past", "torchscript", "published") / "model.onnx"
    prompt = [464, 2068, 7586, 21831]
    expected = greedy_tokens(model, prompt, 16)
    for n, split in (2, "tensor"), (3, "pipeline"):
        result = generate(model, prompt, 16, n=n, split=split)
        assert tokens_of(result) == expected
        assert SLOW not in result.stderr


@pytest.mark.full
def test_an_export_without_a_cache(generate, exported):
    model = exported("llama") / "model.onnx"
    assert_greedy(generate, model, [9, 120, 64], 12, "runs the whole text", n=2, split="tensor")
