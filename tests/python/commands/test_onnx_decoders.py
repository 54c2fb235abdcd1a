"""Which ONNX decoders go on pages, and that all of them give ONNX Runtime's tokens."""

import json

import pytest

from decoders import POSITIONS, VOCABULARY, decoder, greedy_tokens
from harness import error_of, meshc, save_model

PROMPTS = [[5, 17, 3, 88, 41], [9], [token * 7 % VOCABULARY for token in range(29)]]
SLOW = "each run is lowered anew"

# Only a canonical decoder takes this option.
ON_PAGES = {"cache_tokens": 1024}


@pytest.fixture
def generate(tmp_path):
    def run(model, prompts=PROMPTS, count=12, **options):
        path = tmp_path / "prompts.jsonl"
        lines = [json.dumps({"ids": ids, "max_tokens": count}) for ids in prompts]
        path.write_text("\n".join(lines))
        return meshc("generate", save_model(model, tmp_path), prompts=path, **options)

    return run


def assert_greedy(generate, model, prompts=PROMPTS, count=12, **options):
    result = generate(model, prompts, count, **options)
    lines = sorted(map(json.loads, result.stdout.splitlines()), key=lambda line: line["index"])
    expected = [greedy_tokens(model, prompt, count) for prompt in prompts]
    assert len({token for ids in expected for token in ids}) > 2, "so few would hide a fault"
    assert [line["ids"] for line in lines] == expected
    return result


CANONICAL = {
    "flat mask": {"masking": "flat", "kv_heads": 2, "window": 9},
    "mask from a table": {"masking": "table", "positions": "slice"},
    "joined mask": {"masking": "joined", "positions": "prefix", "attention": "merged heads"},
    "assigned mask": {"masking": "scatter", "positions": "sum", "softcap": 1.5, "kv_heads": 1},
    "no padding mask": {"padded": False, "positions": "shape", "masking": "where", "window": 1},
    "merged": {"cache": "merged", "positions": "shape", "kv_heads": 2},
    "single tokens": {"cache": "single", "quirk": "sees all"},
    "Attention": {"attention": "Attention", "kv_heads": 2, "softcap": 1.5},
    "Attention after Concat": {"attention": "Attention after Concat", "kv_heads": 2, "window": 5},
    "MultiHeadAttention": {"attention": "MultiHeadAttention"},
    "GroupQueryAttention": {"attention": "GroupQueryAttention", "kv_heads": 2, "window": 7},
}


@pytest.mark.parametrize("name", CANONICAL)
def test_sequences_run_together(generate, name):
    assert_greedy(generate, decoder(**CANONICAL[name]), **ON_PAGES)


NOT_CAUSAL, NOT_ATTENTION = "mask is not causal", "that attention does not"
OF_LENGTH, MIXES = "depends on the state's length", "may depend on other tokens"

# The reason for not rewriting it, and whether it then needs a lowering for each length.
OTHERS = {
    "sees the next token": ({}, NOT_CAUSAL, False),
    "sees all": ({}, NOT_CAUSAL, False),
    "mask ignores the past": ({"attention": "Attention after Concat"}, NOT_CAUSAL, True),
    "first key stays": ({"window": 3}, NOT_CAUSAL, True),
    "gap": ({}, NOT_CAUSAL, True),
    "gap far away": ({}, NOT_CAUSAL, True),
    "key 4": ({}, NOT_CAUSAL, True),
    "weak mask": ({}, "changes scores that it does not hide", False),
    "sink": ({"attention": "GroupQueryAttention"}, "its softmax", True),
    "softmax of columns": ({}, NOT_ATTENTION, True),
    "heads in turn": ({"kv_heads": 2}, NOT_ATTENTION, True),
    "newest first": ({}, NOT_ATTENTION, True),
    "cache decays": ({}, "is no cache of attention", True),
    "positions restart": ({}, OF_LENGTH, False),
    "positions from the end": ({}, OF_LENGTH, False),
    "scaled by the tokens": ({}, OF_LENGTH, False),
    "mean of the tokens": ({}, MIXES, False),
    "tokens reversed": ({}, MIXES, False),
    "tokens regrouped": ({}, MIXES, False),
    "dynamic range": ({}, MIXES, False),
    "branches differ": ({"cache": "merged"}, "two branches compute differently", False),
}


@pytest.mark.parametrize("quirk", OTHERS)
def test_no_other_decoder_is_rewritten(generate, quirk):
    style, reason, is_slow = OTHERS[quirk]
    model = decoder(quirk=quirk, **style)
    assert reason in error_of(generate(model, status=1, **ON_PAGES))
    assert (SLOW in assert_greedy(generate, model, PROMPTS[:2], 7).stderr) == is_slow


def test_nor_one_that_changes_beyond_any_length_that_is_tried(generate):
    model = decoder(rescale_after=1_000_000)
    assert "(If)" in error_of(generate(model, status=1, **ON_PAGES))


@pytest.mark.parametrize(
    ("style", "longest"),
    [({}, POSITIONS), ({"positions": "slice"}, POSITIONS), ({"masking": "table"}, POSITIONS // 2)],
)
def test_the_tables_set_the_context_length(generate, style, longest):
    result = generate(decoder(layers=1, **style), [[1] * (longest + 1)], 1, status=1)
    assert str(longest) in error_of(result)


@pytest.mark.full
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["gpt2_past", "llama_past"])
def test_exports_are_rewritten(generate, exported, name, exporter):
    assert_greedy(generate, exported(name, exporter) / "model.onnx", **ON_PAGES)
