"""Which ONNX decoders go on pages, and that all of them give ONNX Runtime's tokens."""

import json
import operator
import random
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from decoders import POSITIONS, VOCABULARY, decoder, greedy_tokens
from harness import ROOT, error_of, meshc, save_model

PROMPTS = [[5, 17, 3, 88, 41], [9], [token * 7 % VOCABULARY for token in range(29)]]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    "no padding mask": {
        "padded": False,
        "positions": "cache_position",
        "masking": "where",
        "window": 1,
    },
    "merged": {"cache": "merged", "positions": "prefix", "kv_heads": 2},
    "bias by distance": {"bias": "distance", "window": 20},
    "bias by key": {"bias": "keys", "kv_heads": 2, "softcap": 1.5},
    "bias in buckets": {"bias": "buckets", "masking": "where"},
    "shared cache": {"shares_cache": True},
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
    "tokens shifted": ({}, MIXES, False),
    "running sum": ({}, MIXES, False),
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


def test_keys_of_no_heads_are_refused(generate):
    model = decoder(quirk="no heads", attention="Attention after Concat", kv_heads=1)
    assert "cannot share" in error_of(generate(model, status=1, **ON_PAGES))


def test_genai_config_gives_the_end_tokens(generate, tmp_path):
    model, plain = decoder(attention="GroupQueryAttention"), decoder()
    tokens, others = (greedy_tokens(m, PROMPTS[0], 12) for m in (model, plain))
    end, config = tokens[4], tmp_path / "genai_config.json"

    def printed(model, ends, filename="model.onnx", **options):
        settings = {"decoder": {"filename": filename}, "eos_token_id": ends}
        config.write_text(json.dumps({"model": settings}))
        return json.loads(generate(model, PROMPTS[:1], **options).stdout)["ids"]

    assert printed(model, [VOCABULARY, end]) == tokens[: tokens.index(end) + 1]
    assert printed(model, end, ignore_end_tokens=True) == tokens
    assert printed(model, end, filename="another.onnx") == tokens
    assert printed(plain, others[0]) == others
    config.write_text("{")
    assert "genai_config.json" in error_of(generate(model, status=1))


OPERATORS = {
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Less": operator.lt,
    "GreaterOrEqual": operator.ge,
    "Equal": operator.eq,
    "Sub": operator.sub,
}


def random_condition(rng, depth):
    """A tree of (op, operand, operand), whose leaves are numbers, "query" and "key"."""
    if depth:
        return rng.choice(["And", "Or", "Xor"]), *(random_condition(rng, depth - 1) for _ in "ab")
    compared = rng.choice([("Sub", "query", "key")] * 6 + ["key", "query"])
    return rng.choice(["Less", "Less", "GreaterOrEqual", "Equal"]), compared, rng.randint(-1, 6)


def evaluate(tree, apply, **leaves):
    if isinstance(tree, tuple):
        return apply(tree[0], *(evaluate(part, apply, **leaves) for part in tree[1:]))
    return leaves.get(tree, tree)


def test_random_masks_are_rewritten_just_if_they_are_causal(generate):
    rng, wanted = random.Random(0), {True: 4, False: 8}
    query, key = np.ogrid[:40, :40]
    windows = [(key <= query) & (query - key < width) for width in range(1, 41)]
    while any(wanted.values()):
        causal = "And", ("GreaterOrEqual", "query", "key"), random_condition(rng, 2)
        tree = "Or", ("Equal", "query", "key"), causal
        mask = evaluate(tree, lambda op, a, b: OPERATORS[op](a, b), query=query, key=key)
        is_causal = any((mask == window).all() for window in windows)
        if not wanted[is_causal]:
            continue
        wanted[is_causal] -= 1
        model = decoder(
            layers=1,
            sees=lambda g, query, key, tree=tree: evaluate(tree, g.op, query=query, key=key),
        )
        if is_causal:
            assert_greedy(generate, model, **ON_PAGES)
        else:
            assert NOT_CAUSAL in error_of(generate(model, status=1, **ON_PAGES)), tree


def test_further_inputs_become_constants(generate, tmp_path):
    model = decoder()
    expected = greedy_tokens(model, PROMPTS[0], 12)
    head = next(weight for weight in model.graph.initializer if weight.name == "head")
    np.save(tmp_path / "head.npy", onnx.numpy_helper.to_array(head))
    model.graph.input.append(onnx.helper.make_tensor_value_info("head", head.data_type, head.dims))
    model.graph.initializer.remove(head)
    result = generate(model, PROMPTS[:1], input=f"head={tmp_path / 'head.npy'}", **ON_PAGES)
    assert json.loads(result.stdout)["ids"] == expected


@pytest.mark.parametrize(
    ("style", "longest"),
    [({}, POSITIONS), ({"positions": "slice"}, POSITIONS), ({"masking": "table"}, POSITIONS // 2)],
)
def test_the_tables_set_the_context_length(generate, style, longest):
    result = generate(decoder(layers=1, **style), [[1] * (longest + 1)], 1, status=1)
    assert str(longest) in error_of(result)


def test_a_shorter_context_that_is_stated_stays(generate, tmp_path):
    source = meshc("opt", save_model(decoder(layers=1), tmp_path)).stdout
    stated = source.replace(f"{tmp_path}/", "").replace("func ", "context_length 20\nfunc ", 1)
    assert "context length of 20" in error_of(generate(stated, [[1] * 21], 1, status=1))


@pytest.mark.full
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["gpt2_past", "llama_past"])
def test_exports_are_rewritten(generate, exported, name, exporter):
    assert_greedy(generate, exported(name, exporter) / "model.onnx", **ON_PAGES)


@pytest.fixture(scope="module")
def smol_lm(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    folder = ROOT / ".cache" / "models" / "smollm2-genai-int4"
    if not (folder / "genai_config.json").exists():
        published = tmp_path_factory.mktemp("published")
        for file in ["config", "generation_config", "tokenizer", "tokenizer_config", "model"]:
            file += ".safetensors" if file == "model" else ".json"
            (published / file).symlink_to(hf_hub_download(SMOL, file))
        options = ["-i", published, "-o", folder, "-c", published / "cache", "-p", "int4"]
        options += ["-e", "cpu", "--extra_options", "hf_token=false"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *options], check=True, timeout=600)
    return folder / "model.onnx"


@pytest.mark.full
def test_a_model_of_the_genai_builder(generate, smol_lm):
    """With activations of 8 bits, near ties go either way, in ONNX Runtime too."""
    model, prompt, count = onnx.load(smol_lm), [504, 3575, 282, 4649, 314], 32
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    exact = onnxruntime.InferenceSession(model.SerializeToString())
    past = {x.name: np.zeros((1, 3, 0, 64), "f") for x in exact.get_inputs() if "past" in x.name}
    for n, activations, slack in (1, "int8", 0.5), (2, "f32", 0):
        options = ON_PAGES | {"n": n, "activations": activations, "ignore_end_tokens": True}
        result = generate(smol_lm, [prompt], count, **options)
        tokens = json.loads(result.stdout)["ids"]
        ids = np.array([prompt + tokens[:-1]])
        feeds = past | {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        logits = exact.run(["logits"], feeds)[0][0, -count:]
        assert (logits.max(axis=1) - logits[range(count), tokens]).max() <= slack
