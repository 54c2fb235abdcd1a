"""A decoder's pages on several ranks, against the same decoder in NumPy."""

import functools
import json

import numpy as np
import pytest

from harness import SYNC_SENDS, meshc, save_model

VOCABULARY, WIDTH, SIZE, NEW_TOKENS = 53, 12, 4, 6
# Query heads, key-value heads, window and softcap.
LAYERS = [(6, 2, 0, 0.0), (4, 1, 37, 0.0), (3, 3, 0, 2.0), (4, 2, 5, 0.0)]
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(0, VOCABULARY, n).tolist() for n in (1, 30, 300, 64, 7)]


def weight(rows, columns, spread=None):
    return (RANDOM.normal(size=(rows, columns)) * (spread or rows**-0.5)).astype(np.float32)


WEIGHTS = {"table": weight(VOCABULARY, WIDTH, 1), "at": weight(320, WIDTH, 1)}
WEIGHTS["head"] = weight(WIDTH, VOCABULARY)
for i, (heads, shared, _, _) in enumerate(LAYERS):
    for name, count in ("q", heads), ("k", shared), ("v", shared):
        WEIGHTS[f"w{name}{i}"] = weight(WIDTH, count * SIZE)
    WEIGHTS[f"wo{i}"] = weight(heads * SIZE, WIDTH, 0.6)


def decoder():
    lines = [
        f"%{name} = Constant() {{value = f32{list(w.shape)} {w.ravel().tolist()}}}"
        for name, w in WEIGHTS.items()
    ]
    lines += [
        f"%by_heads = Constant() {{value = i64[4] [0, 0, -1, {SIZE}]}}",
        "%flat = Constant() {value = i64[3] [0, 0, -1]}",
        "%positions = positions(%input_ids)",
        "%tokens = Gather(%table, %input_ids)",
        "%places = Gather(%at, %positions)",
        "%x0 = Add(%tokens, %places)",
    ]
    for i, (_, _, window, softcap) in enumerate(LAYERS):
        for name in "qkv":
            lines.append(f"%all_{name}{i} = MatMul(%x{i}, %w{name}{i})")
            lines.append(f"%{name}{i} = Reshape(%all_{name}{i}, %by_heads)")
        settings = f"{{window = {window}, softcap = {softcap}, cache = 1}}"
        lines += [
            f"%seen{i} = causal_attention(%q{i}, %k{i}, %v{i}) {settings}",
            f"%joined{i} = Reshape(%seen{i}, %flat)",
            f"%mixed{i} = MatMul(%joined{i}, %wo{i})",
            f"%sum{i} = Add(%x{i}, %mixed{i})",
            f"%x{i + 1} = Sin(%sum{i})",
        ]
    lines += [f"%logits = MatMul(%x{len(LAYERS)}, %head)", "return %logits"]
    return "func @main(%input_ids: i64[batch,seq]) {\n" + "\n".join(lines) + "\n}\n"


def logits_of(ids):
    x = (WEIGHTS["table"][ids] + WEIGHTS["at"][: len(ids)]).astype(np.float64)
    back = np.subtract.outer(np.arange(len(ids)), np.arange(len(ids)))
    for i, (heads, shared, window, softcap) in enumerate(LAYERS):
        q, k, v = ((x @ WEIGHTS[f"w{n}{i}"]).reshape(len(ids), -1, SIZE) for n in "qkv")
        k, v = (np.repeat(a, heads // shared, axis=1) for a in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(SIZE)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        weights = np.exp(scores) * ((back >= 0) & (back < (window or len(ids))))
        seen = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        x = np.sin(x + seen.reshape(len(ids), -1) @ WEIGHTS[f"wo{i}"])
    return x @ WEIGHTS["head"]


@functools.cache
def expected_tokens():
    sequences = [list(prompt) for prompt in PROMPTS]
    for ids in sequences:
        for _ in range(NEW_TOKENS):
            ids.append(int(logits_of(ids)[-1].argmax()))
    return [ids[-NEW_TOKENS:] for ids in sequences]


def generate(folder, **options):
    path = folder / "prompts.jsonl"
    path.write_text(
        "".join(json.dumps({"ids": p, "max_tokens": NEW_TOKENS}) + "\n" for p in PROMPTS)
    )
    return meshc("generate", save_model(decoder(), folder), prompts=path, **options)


@pytest.mark.parametrize(
    ("ranks", "split"), [(5, "tensor"), (4, "pipeline"), (4, "pipeline=2,tensor=2")]
)
def test_steps_of_every_size_find_their_pages(tmp_path, ranks, split):
    printed = generate(tmp_path, n=ranks, split=split, env=SYNC_SENDS).stdout
    lines = sorted(map(json.loads, printed.splitlines()), key=lambda line: line["index"])
    assert [line["ids"] for line in lines] == expected_tokens()


def test_a_run_computes_all_logits_without_pages(tmp_path):
    ids = np.array([PROMPTS[2][:50], PROMPTS[2][50:100]])
    np.save(tmp_path / "ids.npy", ids)
    model, given = save_model(decoder(), tmp_path), f"input_ids={tmp_path / 'ids.npy'}"
    meshc("run", model, input=given, output_dir=tmp_path, n=2, split="tensor")
    expected = [logits_of(row) for row in ids]
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-4)
