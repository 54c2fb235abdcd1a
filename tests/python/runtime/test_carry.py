"""State that stays on the ranks, against ONNX Runtime with the state fed back by hand."""

import json
import pickle

import numpy as np
import pytest
from onnx import numpy_helper

from decoders import DEPTH, VOCABULARY, decoder, ints
from harness import (
    ROOT,
    Graph,
    assert_close,
    finish,
    load_outputs,
    on_model,
    reference,
    refusal,
    run,
    start,
)
from models import hosts_text
from test_python_api import python

CACHE = {"present.*": "past_key_values.*"}


@pytest.fixture
def take_steps(tmp_path):
    def take(model, steps, slow=None, **options):
        """`slow`, if given, is the reason that a notice must give, or "" for no notice."""
        path = tmp_path / "steps.pickle"
        path.write_bytes(pickle.dumps((model.SerializeToString(), options, steps)))
        result = finish(start(python(ROOT / "tests" / "api" / "run_steps.py", path)))
        assert result.returncode == 0, result.stderr
        if slow is not None:
            assert ("lowered anew" in result.stderr) == bool(slow), result.stderr
            assert slow in result.stderr
        return pickle.loads(path.read_bytes())

    return take


def empty_cache(model, batch):
    return {
        given.name: np.zeros((batch, given.type.tensor_type.shape.dim[1].dim_value, 0, DEPTH), "f")
        for given in model.graph.input
        if given.name.startswith("past")
    }


class Conversation:
    """Collects a decoder's steps, and the logits that they must give."""

    def __init__(self, model, rng):
        self.model, self.rng, self.steps, self.expected = model, rng, [], []
        self.names = {given.name for given in model.graph.input}

    def begin(self, batch, past=0):
        """With a past, the next step gives it. Otherwise the state is reset."""
        self.mask = np.ones((batch, past), np.int64)
        self.cache = {
            name: self.rng.standard_normal((*empty.shape[:2], past, DEPTH), np.float32)
            for name, empty in empty_cache(self.model, batch).items()
        }
        self.given = self.cache if past else {}
        if not past:
            self.steps.append(None)
            self.expected.append(None)

    def feed(self, length, hidden=0.0, left=0):
        batch, past = self.mask.shape
        seen = self.rng.random((batch, length)) >= hidden
        seen[:, 0] |= past == 0
        seen &= np.arange(length) >= np.reshape(left, (-1, 1))
        feed = {
            "input_ids": self.rng.integers(VOCABULARY, size=(batch, length)),
            "attention_mask": np.hstack([self.mask, seen.astype(np.int64)]),
            "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
            "cache_position": np.arange(past, past + length),
            "use_cache_branch": np.array([past > 0]),
        }
        return {name: value for name, value in feed.items() if name in self.names} | self.given

    def say(self, length, times=1, hidden=0.0, left=0):
        """`left` is how many of each row's first tokens are padding."""
        for _ in range(times):
            feed = self.feed(length, hidden, left)
            outputs = reference(self.model, self.cache | feed)
            self.steps.append(feed)
            self.expected.append({"logits": outputs.pop("logits")})
            self.cache = dict(zip(self.cache, outputs.values(), strict=True))
            self.mask, self.given = feed["attention_mask"].copy(), {}

    def fail(self, message, **changes):
        feed = self.feed(1)
        self.steps.append(feed | {name: change(feed[name]) for name, change in changes.items()})
        self.expected.append(message)

    def check(self, results):
        for result, expected in zip(results, self.expected, strict=True):
            if isinstance(expected, dict):
                assert isinstance(result, dict), result
                assert list(result) == ["logits"]
                assert_close(result, expected, atol=1e-4)
            elif expected:
                assert expected in result


@pytest.mark.parametrize(
    ("ranks", "split", "style"),
    [
        (1, "auto", {"masking": "where", "window": 11}),
        (2, "data", {"positions": "sum"}),
        (3, "tensor", {"kv_heads": 2, "positions": "shape"}),
        (3, "tensor", {"heads": 2, "kv_heads": 1}),
        (4, "pipeline=2,data=2", {"masking": "flat", "positions": "prefix"}),
        (1, "auto", {"masking": "scatter", "positions": "slice"}),
        (1, "auto", {"attention": "Attention", "kv_heads": 2}),
        (1, "auto", {"bias": "distance"}),
        (2, "tensor", {"bias": "buckets"}),
    ],
)
def test_batches_of_conversations(take_steps, rng, ranks, split, style):
    c = Conversation(decoder(**style), rng)
    c.begin(batch=3)
    c.say(6, hidden=0.3)
    c.say(1, times=4)
    c.fail("Gather", input_ids=lambda ids: ids + VOCABULARY)
    too_short = "out of range" if style.get("masking") == "flat" else "broadcast"
    c.fail(too_short, attention_mask=lambda mask: mask[:, 2:])
    c.say(1, times=14, hidden=0.5)  # New tokens are padding too.
    c.say(5, times=2)
    c.say(1, times=2)
    c.say(110, times=3)  # Several pages at once.
    c.say(1, times=2)
    c.begin(batch=2, past=9)
    c.say(1, times=3)
    c.begin(batch=3)
    c.say(1, times=5)
    slow = "CumSum" if style.get("positions") == "sum" else ""
    c.check(take_steps(c.model, c.steps, slow, carry=CACHE, ranks=ranks, split=split))


def test_unequal_ranks_keep_their_shares_of_a_cache(take_steps, rng, tmp_path):
    """Left to each step, long ones would favour rank 0 and short ones rank 1."""
    (tmp_path / "hosts").write_text(
        "host { ranks: [0] costs { gflops: 1 memory_gbps: 0.01 cache_gbps: 99 } }"
        "host { ranks: [1] costs { gflops: 0.1 memory_gbps: 1 cache_gbps: 99 } }"
    )
    c = Conversation(decoder(), rng)
    c.begin(batch=1)
    c.say(1, times=2)
    c.say(110)
    c.say(1, times=2)
    options = {"ranks": 2, "split": "tensor", "mesh": str(tmp_path / "hosts")}
    c.check(take_steps(c.model, c.steps, "", carry=CACHE, **options))


@pytest.mark.parametrize(
    ("speeds", "split", "style"),
    [
        ((1, 1, 1), "tensor", {"heads": 2, "kv_heads": 1}),
        ((1, 9, 1), "tensor", {"heads": 2, "kv_heads": 1}),  # Rank 0 gets no head.
        ((1, 1, 1, 1), "pipeline=2,tensor=2", {"kv_heads": 2}),
    ],
)
def test_a_cache_leaves_its_pages_and_comes_back(take_steps, rng, tmp_path, speeds, split, style):
    (tmp_path / "hosts").write_text(hosts_text(*speeds))
    options = {"ranks": len(speeds), "split": split, "mesh": str(tmp_path / "hosts")}
    c = Conversation(decoder(**style), rng)
    c.begin(batch=2)
    c.say(70)
    c.say(1, times=2)
    c.mask[0, 3:40] = 0  # In pages that are full.
    c.say(1, times=2)
    c.mask[:] = 1
    c.say(1)
    c.mask[1, 5] = 2  # Pages take only ones and zeros.
    c.say(1)
    c.mask[1, 5] = 0
    c.say(1, times=2)
    c.given = {name: past[:, :, :-1] for name, past in c.cache.items()}
    c.fail("Gather", input_ids=lambda ids: ids + VOCABULARY, attention_mask=lambda m: m[:, 1:])
    c.given = {}
    c.say(1, times=2)
    c.check(take_steps(c.model, c.steps, "ones and zeros", carry=CACHE, **options))


@pytest.mark.parametrize(
    "style",
    [
        {"attention": "GroupQueryAttention", "kv_heads": 2},
        {"cache": "merged", "positions": "cache_position", "rescale_after": 33},
    ],
)
def test_conversations_without_padding(take_steps, rng, style):
    c = Conversation(decoder(**style), rng)
    for _ in range(2):
        c.begin(batch=2)
        c.say(29)
        c.say(1, times=7)
    c.check(take_steps(c.model, c.steps, "", carry=CACHE))


@pytest.mark.parametrize("shares_cache", [False, True])
def test_padding_on_the_left_in_a_pipeline(take_steps, rng, shares_cache):
    """It fills whole pages. Each stage has pages of its own for a cache that they share."""
    c = Conversation(decoder(shares_cache=shares_cache), rng)
    c.begin(batch=3)
    c.say(70, left=[0, 33, 69])
    c.say(1, times=3)
    c.check(take_steps(c.model, c.steps, "", carry=CACHE, ranks=2, split="pipeline"))


def test_a_token_that_sees_no_key(take_steps, rng):
    """Its result is whatever the model's own mask makes of it."""
    c = Conversation(decoder(window=2), rng)
    c.begin(batch=2)
    c.say(3)
    c.say(1)
    c.say(1, times=3, hidden=1)
    c.say(1, times=2)
    c.check(take_steps(c.model, c.steps, "sees no key", carry=CACHE))


def test_a_mask_that_hides_the_keys_of_another_row(take_steps, rng):
    c = Conversation(decoder(quirk="padding of the next row"), rng)
    c.begin(batch=2)
    c.say(9, hidden=0.4)
    c.say(1, times=3)
    c.check(take_steps(c.model, c.steps, "just the keys that are padding", carry=CACHE))


def test_a_cache_that_outgrows_the_pool(take_steps, rng):
    """The pages of 40 short rows take more memory than the rows themselves."""
    c = Conversation(decoder(), rng)
    c.begin(batch=40)
    c.say(1, times=4)
    c.check(take_steps(c.model, c.steps, "pool", carry=CACHE, options=["--memory-limit", "900K"]))


@pytest.mark.parametrize("options", [{}, {"n": 4, "split": "tensor=2,data=2"}])
def test_a_data_set_in_pieces_of_one_text(rng, tmp_path, options):
    """Three texts of 300 tokens, 30 at a time, give the logits and the cache of a single run."""
    model = decoder(positions="shape", padded=False)
    ids = rng.integers(VOCABULARY, size=(3, 300))
    pieces = {"input_ids": np.vstack(np.hsplit(ids, 10))}
    carry = "present.*=past_key_values.*"
    result = on_model(
        "run", model, pieces, carry=carry, batch_size=3, output_dir=tmp_path, **options
    )
    expected = reference(model, {"input_ids": ids} | empty_cache(model, 3))
    expected["logits"] = np.vstack(np.hsplit(expected["logits"], 10))
    assert_close(load_outputs(tmp_path), expected, atol=1e-4)
    assert "lowered anew" not in result.stderr


def test_a_16_bit_cache_comes_out_of_its_pages(rng, tmp_path):
    ids = rng.integers(VOCABULARY, size=(1, 40))
    style = {"positions": "shape", "padded": False, "layers": 1}
    pieces, carry = {"input_ids": ids.reshape(4, 10)}, "present.*=past_key_values.*"
    model = decoder(dtype=np.float16, **style)
    result = on_model("run", model, pieces, carry=carry, batch_size=1, output_dir=tmp_path)
    expected = reference(decoder(**style), {"input_ids": ids} | empty_cache(model, 1))
    expected["logits"] = expected["logits"].reshape(4, 10, -1)
    halved = {name: np.float16(value) for name, value in expected.items()}
    assert_close(load_outputs(tmp_path), halved, atol=0.03)
    assert "lowered anew" not in result.stderr


def recurrent(rng):
    """Its state is a wide vector, and a table that it only reads."""
    g = Graph()
    ids = g.input(ints(1, 2, 3), "ids", ["batch"])
    h = g.input(rng.standard_normal((3, 64), np.float32), "h_in", ["batch", 64])
    table = g.input(rng.standard_normal((5, 64), np.float32), "table_in")
    mixed = g.MatMul(h, rng.standard_normal((64, 64), np.float32) / 8)
    g.Tanh(g.Add(g.Add(mixed, g.Gather(table, ids)), np.float32(0.5)), results=["h_out"])
    g.Identity(table, results=["table_out"])
    g.MatMul("h_out", rng.standard_normal((64, 2), np.float32), results=["y"])
    g.output("h_out", "y", "table_out")
    return g


@pytest.mark.parametrize(("ranks", "split"), [(1, "auto"), (3, "tensor"), (2, "pipeline")])
def test_state_of_one_shape(take_steps, rng, ranks, split):
    g = recurrent(rng)
    model, ids = g.model(), {"ids": g.feeds["ids"]}
    other = {"h_in": -g.feeds["h_in"]}
    bad = {"ids": ints(0, 9, 0)}
    first = ids | {"table_in": np.zeros_like(g.feeds["table_in"])}
    steps = [first, ids, g.feeds, ids, bad, bad | other, ids, ids | other, ids, None, first]
    results = take_steps(model, steps, carry={"*_out": "*_in"}, ranks=ranks, split=split)
    zeros = state = {name: np.zeros_like(g.feeds[name]) for name in ("h_in", "table_in")}
    for feed, result in zip(steps, results, strict=True):
        if feed is None:
            state = zeros
        elif feed["ids"] is bad["ids"]:
            assert "Gather" in result
        else:
            outputs = reference(model, state | feed)
            assert_close(result, {"y": outputs["y"]})
            state = {"h_in": outputs["h_out"], "table_in": outputs["table_out"]}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_history_that_is_also_an_output(take_steps, ranks):
    g = Graph()
    old = g.input(ints(), "old", ["length"])
    g.Concat(old, g.input(ints(), "more", ["count"]), axis=0, results=["new"])
    g.output("new", g.Identity(old, results=["before"]))
    steps = [{"more": np.arange(3 * step, 3 * step + 3)} for step in range(5)]
    results = take_steps(g.model(), steps, carry={"new": "old"}, ranks=ranks)
    assert [list(result["before"]) for result in results] == [list(range(3 * n)) for n in range(5)]


def with_memory():
    """Like an encoder-decoder's cross-attention cache, its memory is only read and handed on."""
    g = Graph()
    ids = g.Cast(g.input(ints(1, 2)[None], "input_ids", [1, "length"]), to=1)
    own = g.input(np.zeros((1, 0), "f"), "past_key_values.decoder", [1, "past"])
    memory = g.input(np.float32([[3, 4]]), "past_key_values.encoder", [1, "source"])
    g.Concat(own, ids, axis=1, results=["present.decoder"])
    g.Identity(memory, results=["present.encoder"])
    total = g.Add(g.ReduceSum("present.decoder"), g.ReduceSum(memory))
    g.output(g.Mul(total, np.float32([[[1, 2]]]), results=["logits"]))
    g.output("present.decoder", "present.encoder")
    return g


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_that_is_never_added_to_cannot_start_empty(take_steps, ranks):
    g = with_memory()
    ids = {"input_ids": g.feeds["input_ids"]}
    given = ids | {"past_key_values.encoder": g.feeds["past_key_values.encoder"]}
    empty = ids | {"past_key_values.encoder": np.zeros((1, 0), "f")}
    steps = [ids, given, ids, None, empty, None, ids]
    results = take_steps(g.model(), steps, carry=CACHE, ranks=ranks)
    assert [results[i]["logits"].flat[0] for i in (1, 2, 4)] == [10, 13, 3]
    for i in 0, 6:
        assert 'adds nothing to the carried input "past_key_values.encoder"' in results[i]


def test_nor_can_it_on_the_command_line(tmp_path):
    g = with_memory()
    (tmp_path / "prompt.txt").write_text("1 2")
    ids, carry = {"input_ids": g.feeds["input_ids"]}, "present.*=past_key_values.*"
    generate = {"command": "generate", "prompt_ids": tmp_path / "prompt.txt", "max_tokens": 1}
    assert "cannot start empty" in refusal(g.model(), ids, carry=carry)
    assert "cannot start empty" in refusal(g.model(), **generate)


def test_nor_as_zeros_where_a_mask_gives_its_length():
    g = with_memory()
    g.output(g.Mul("past_key_values.encoder", g.input(np.ones((1, 2), "f"), "mask", [1, "source"])))
    feeds = {name: g.feeds[name] for name in ("input_ids", "mask")}
    message = refusal(g.model(), feeds, carry="present.*=past_key_values.*")
    assert '"past_key_values.encoder", so it cannot start as zeros' in message


def test_state_starts_as_its_initializer(take_steps, rng):
    c = Conversation(decoder(layers=1), rng)
    c.begin(batch=1, past=3)
    first = c.cache
    c.model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in first.items())
    for _ in range(2):
        c.begin(batch=1)
        c.cache, c.mask = first, np.ones((1, 3), np.int64)
        c.say(1, times=3)
    c.check(take_steps(c.model, c.steps, carry=CACHE))


@pytest.mark.parametrize("options", [{}, {"n": 3, "split": "tensor"}, {"n": 2, "split": "data"}])
def test_a_single_run_writes_the_state_too(rng, options):
    g = recurrent(rng)
    outputs = run(g.model(), g.feeds, carry="*_out=*_in", output="y", **options)
    assert_close(outputs, reference(g.model(), g.feeds))


def test_explain_sends_no_state():
    dims = ["batch=1", "length=1", "past=500", "total=501"]
    options = {"n": 2, "split": "tensor", "dim": dims, "json": True}
    for carry, expected in (None, 8), ("present.*=past_key_values.*", 0):
        report = json.loads(on_model("explain", decoder(), carry=carry, **options).stdout)
        keys = [transfer["key"] for transfer in report["transfers"]]
        assert sum("past" in key or "present" in key for key in keys) == expected


def test_bench_goes_on_from_run_to_run():
    """The index is out of range in the sixth run. With warm-up, 2 iterations are five runs."""
    g = Graph()
    count = g.input(ints(0), "count")
    g.Add(count, ints(1), results=["counted"])
    g.output("counted", g.Gather(np.arange(5), count))
    options = {"carry": "counted=count", "json": True, "n": 2}
    assert json.loads(on_model("bench", g.model(), iterations=2, **options).stdout)["min_ms"] > 0
    assert "5" in refusal(g.model(), command="bench", iterations=3, status=3, **options)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"carry": "h_out"}, 2, "give OUTPUT=INPUT"),
        ({"carry": "*_out=h_in"}, 2, "as many * on each side"),
        ({"carry": "h_ou=h_in"}, 1, 'no output matches h_ou; did you mean "h_out"'),
        ({"carry": "*_out=*_inn"}, 1, '"h_inn", which is no input; did you mean "h_in"'),
        ({"carry": ["h_out=h_in", "y=h_in"]}, 1, '"h_in" is fed twice'),
        ({"carry": "y=h_in"}, 1, '"y" is f32[3,2], so it cannot feed "h_in"'),
        ({"carry": "h_out=h_in", "microbatches": 2}, 2, "leave out --microbatches"),
        ({"carry": "h_out=h_in", "n": 2, "split": "spatial"}, 2, "cannot divide state"),
    ],
)
def test_refusals(rng, options, status, message):
    g = recurrent(rng)
    assert message in refusal(g.model(), g.feeds, status=status, **options)


def test_state_with_two_open_dimensions_must_be_given():
    g = Graph()
    old = g.input(np.ones((1, 2, 3), np.float32), "old", [1, "a", "b"])
    g.Concat(old, np.ones((1, 2, 1), np.float32), axis=2, results=["new"])
    g.output("new")
    assert "cannot tell how the carried input" in refusal(g.model(), carry="new=old")
    assert run(g.model(), carry="new=old", dim="a=2")["new"].shape == (1, 2, 1)


@pytest.mark.parametrize("given", [False, True])
def test_state_cannot_decide_a_shape(given):
    g = Graph()
    g.Add(g.input(ints(2), "count"), ints(1), results=["counted"])
    g.output("counted", g.Slice(np.arange(9), ints(0), "count"))
    message = refusal(g.model(), g.feeds if given else {}, carry="counted=count")
    assert 'decides a shape: the input "count" stays on the ranks' in message
