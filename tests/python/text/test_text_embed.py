"""meshc embed, against ONNX Runtime on each text alone, and against sentence-transformers."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, error_of, meshc
from texts import SCRIPTS, SmallEncoder, staged

WORDS = " ".join(SCRIPTS).split()[:-1]


@pytest.fixture
def small(tmp_path):
    return SmallEncoder(tmp_path / "model")


def embed(model, texts, folder, *words, **options):
    (folder / "texts.txt").write_text("".join(f"{text}\n" for text in texts))
    return meshc("embed", model, "texts.txt", *words, o="out.npy", cwd=folder, **options)


def some_texts(rng, count):
    return [" ".join(rng.choice(WORDS, rng.integers(9))) for _ in range(count)] + ["last"]


def test_vectors_come_in_the_files_order(small, tmp_path, rng):
    texts = some_texts(rng, 60)
    result = embed(small.folder, texts, tmp_path, n=2)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), small.vectors(texts), atol=1e-5)
    truncated = sum(bool(small.tokenizer.encode(text).overflowing) for text in texts)
    assert truncated > 5 and "" in texts
    assert f"; {truncated} of the texts truncated to 24 tokens" in result.stdout
    assert "states no pooling" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out.npy", "texts.txt"]


def test_the_vectors_replace_no_input(small, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("The kettle\n")
    of_model = [("model", small.folder / name) for name in ["onnx/model.onnx", "tokenizer.json"]]
    for what, path in ("texts", texts), *of_model:
        result = meshc("embed", small.folder, texts, o=path, status=2)
        assert f"would overwrite the {what}" in error_of(result)
    result = meshc("embed", small.folder, texts, o=tmp_path / "v.npy", save_mesh=path, status=2)
    assert "tokenizer.json would overwrite a file in the model's folder" in error_of(result)


def test_the_folder_states_the_pooling_unless_an_option_does(small, tmp_path):
    texts = ["The kettle", "Zug um 07:45"]
    tokens = [small.tokens(text) for text in texts]
    small.state_pooling({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True})
    assert embed(small.folder, texts, tmp_path).stderr == ""
    expected = [np.r_[t[0], t.max(0)] for t in tokens]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    embed(small.folder / "onnx" / "model.onnx", texts, tmp_path, pooling="last", normalize="on")
    expected = [t[-1] / np.linalg.norm(t[-1]) for t in tokens]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    small.state_pooling({"pooling_mode": "mean"}, "Dense")
    assert "lacks the folder's Dense module" in error_of(
        embed(small.folder, texts, tmp_path, status=1)
    )


def test_finished_windows_are_kept_and_damaged_ones_are_not(small, tmp_path, rng):
    """The last text fails in a rank, so the test puts a vector in its place."""
    window, partial = staged("meshc._text.vector_file").WINDOW, tmp_path / "out.npy.partial"
    texts = list(rng.choice(some_texts(rng, 9), 2 * window))
    missing = "<lacking>"
    embed(small.folder, [*texts, missing], tmp_path, status=3)
    assert not (tmp_path / "out.npy").exists()
    before = partial.read_bytes()
    result = embed(small.folder, [*texts, "other"], tmp_path, status=1)
    assert "discard them with --restart" in result.stderr
    assert partial.read_bytes() == before

    job, rows = before[-32:], len(texts) + 1
    with partial.open("r+b") as file:
        file.seek(128 + (window + 5) * 32)
        file.write(b"torn")
    output = staged("meshc._text.vector_file").VectorFile(tmp_path / "out.npy")
    assert "another command is writing it" in embed(small.folder, texts, tmp_path, status=1).stderr
    output.begin(job, rows, 8, restart=False)
    assert [output.has(i) for i in range(3)] == [True, False, False]
    output.put(2, np.ones((1, 8)))
    output.close()
    result = embed(small.folder, [*texts, missing], tmp_path, resume=True)
    assert f"{window + 1} of them from before" in result.stdout
    np.testing.assert_allclose(np.load(tmp_path / "out.npy")[:-1], small.vectors(texts), atol=1e-5)


def test_a_failure_before_any_work_leaves_no_file(small, tmp_path):
    embed(small.folder, ["<lacking>"], tmp_path, status=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "texts.txt"]


def test_the_output_must_be_a_regular_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    for name, cause in {".": "no regular", "pipe": "no regular", "no/v.npy": "its folder"}.items():
        with pytest.raises(staged().RefusedError, match=cause):
            staged("meshc._text.vector_file").VectorFile(Path(name))


def test_a_gguf_file_is_no_encoder(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    with pytest.raises(staged().RefusedError, match="an encoder must be in ONNX"):
        staged("meshc._text.encoder").onnx_file(tmp_path / "m.gguf")


def test_an_unfinished_file_of_the_first_format_opens(tmp_path):
    shutil.copy(ROOT / "tests" / "data" / "vectors-1.npy.partial", tmp_path / "v.npy.partial")
    output = staged("meshc._text.vector_file").VectorFile(tmp_path / "v.npy")
    output.begin(bytes(range(32)), 3, 2, restart=False)
    assert output.has(0)
    output.finish()
    output.close()
    assert np.load(tmp_path / "v.npy").tolist() == [[0, 1], [2, 3], [4, 5]]


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return list(staged("meshc._text.texts").read_texts(folder / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_they_are_saved(tmp_path, encoding, newline):
    texts = ["Café", "", "a\u2028b 🦙"]
    for ending in ["", newline, newline * 3]:
        assert read(tmp_path, "t.txt", (newline.join(texts) + ending).encode(encoding)) == texts
    lines = [json.dumps({"id": 1, "text": "a\nb"}), "", '"Café"']
    assert read(tmp_path, "t.jsonl", newline.join(lines).encode(encoding)) == ["a\nb", "Café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", b"good\ncaf\xe9\n", "t.txt:2: is not UTF-8"),
        ("t.txt", b"\x93NUMPY\x01\x00", "t.txt:1: is not UTF-8"),
        ("t.txt", b"x" * (5 << 20), "t.txt:1: a line may have"),
        ("t.jsonl", b'"a"\n{"text": "b"', "t.jsonl:2: is not JSON"),
        ("t.jsonl", b'{"body": "b"}', 't.jsonl:1: expected a string, or an object whose "text"'),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named(tmp_path, name, content, message):
    with pytest.raises(staged().RefusedError, match=message):
        read(tmp_path, name, content)


@pytest.mark.full
def test_equal_to_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = [" ".join(text.split()) for text in SCRIPTS]
    texts += ["", "A very long sentence " + "that goes on and on " * 70, "a"]
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    result = embed("Xenova/all-MiniLM-L6-v2", texts, tmp_path, n=2, max_length=256)
    assert "1 of the texts truncated" in result.stdout
    expected = model.encode(texts)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=2e-6)
    result = embed("Xenova/all-MiniLM-L6-v2", ["a"], tmp_path, max_length=513, status=2)
    assert "--max-length 513 is too long" in error_of(result)

    # The same model in the folder that sentence-transformers saves, which states all the rest.
    model.save(str(tmp_path / "saved"))
    onnx_file = staged("meshc._text.hub").find_model("Xenova/all-MiniLM-L6-v2")
    (tmp_path / "saved" / "model.onnx").symlink_to(onnx_file)
    assert embed("saved", texts, tmp_path).stderr == ""
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=2e-6)
