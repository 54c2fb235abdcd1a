"""Small hand-built encoder-decoder models in Optimum's form, and ONNX Runtime's tokens."""

import numpy as np
import onnxruntime
from onnx import TensorProto

from decoders import DEPTH, END, VOCABULARY, Body, Style, add_weights, branch, ints
from harness import Graph

STATES, MASK = "encoder_hidden_states", "encoder_attention_mask"
FEATURES = 5


def encoder(heads=4, frames=None):
    """Of ids with a mask. Or else of so many `frames` of features, of which it makes half as many
    rows. Each row depends on all the input."""
    g, rng, width = Graph(opset=18), np.random.default_rng(3), heads * DEPTH
    if frames:
        features = g.input(np.float32([]), "input_features", ["batch", FEATURES, frames])
        weights = rng.standard_normal((width, FEATURES, 2)).astype("f")
        x = real = g.Transpose(g.Conv(features, weights, strides=[2]), perm=[0, 2, 1])
    else:
        ids, mask = (g.input(ints(), name, ["b", "n"]) for name in ("input_ids", "attention_mask"))
        x = g.Gather(rng.standard_normal((VOCABULARY, width)).astype("f"), ids)
        real = g.Mul(x, g.Cast(g.Unsqueeze(mask, ints(2)), to=TensorProto.FLOAT))
    x = g.Add(x, g.Mul(g.ReduceSum(real, ints(1)), np.float32(0.1)))
    mixed = g.MatMul(x, (rng.standard_normal((width, width)) / 4).astype("f"))
    g.output(g.Tanh(mixed, results=["last_hidden_state"]))
    return g.model()


class CrossBody(Body):
    def __init__(self, g, style, has_past, masks):
        self.masks = masks
        super().__init__(g, style, has_past)

    def hidden(self):
        g, quirk = self.g, self.style.quirk
        mask = (
            g.Slice(MASK, ints(-1), -END, ints(1), ints(-1)) if quirk == "mask reversed" else MASK
        )
        real = g.Cast(g.Unsqueeze(mask, ints(1, 2)), to=self.element)
        return g.Mul(g.Sub(self.number(1), real), self.lowest)

    def attend(self, layer, x):
        g, quirk = self.g, self.style.quirk
        y = super().attend(layer, x)
        states = g.CumSum(STATES, np.int64(1)) if quirk == "keys mix the rows" else STATES
        if quirk == "keys of the tokens":
            states = g.Add(states, g.ReduceMean(x, ints(1)))
        q, k, v = (
            self.by_heads(g.MatMul(source, f"cross_{part}{layer}"), self.style.heads)
            for source, part in ((g.Add(x, y), "query"), (states, "key"), (states, "value"))
        )
        self.present += [k, v]
        scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
        if self.masks and not (quirk == "one layer sees padding" and layer):
            scores = g.Add(scores, self.hidden())
        if quirk == "sees only the first rows":
            rows = g.Range(np.int64(0), self.size(STATES, 1), np.int64(1))
            scores = g.Where(g.Less(rows, np.int64(50)), scores, self.lowest)
        if quirk == "mean of the states":
            y = g.Add(y, g.ReduceMean(STATES, ints(1)))
        return g.Add(y, self.joined_heads(g.MatMul(g.Softmax(scores), v)))


def decoder(masks=True, rows="rows", cache="none", **choices):
    """`cache` is "none" for Optimum's decoder_model, or "past", or "merged"."""
    style = Style(padded=False, positions="shape", **choices)
    g, rng, width = Graph(opset=18), np.random.default_rng(4), style.heads * DEPTH
    add_weights(g, style)
    parts = []
    for layer in range(style.layers):
        parts += [f"{layer}.{part}" for part in ("key", "value", "encoder.key", "encoder.value")]
        for part in ("query", "key", "value"):
            weights = 2 * width**-0.5 * rng.standard_normal((width, width))
            g.weight(weights.astype("f"), f"cross_{part}{layer}")
    g.input(ints(), "input_ids", ["batch", "length"])
    g.input(np.float32([]), STATES, ["batch", rows, width])
    if masks:
        g.input(ints(), MASK, ["batch", rows])
    for part in parts if cache != "none" else []:
        g.input(np.float32([]), f"past_key_values.{part}", ["batch", style.heads, part, DEPTH])

    def results(graph, has_past):
        body = CrossBody(graph, style, has_past, masks)
        return [body.logits, *body.present]

    names = ["logits"] + [f"present.{part}" for part in parts]
    if cache == "merged":
        flag = g.input(np.array([True]), "use_cache_branch")
        with_past, without = (branch(g, lambda b, p=p: results(b, p)) for p in (True, False))
        g.If(flag, then_branch=with_past, else_branch=without, results=names)
    else:
        for name, value in zip(names, results(g, cache == "past"), strict=True):
            g.Identity(value, results=[name])
    g.output(*names)
    return g.model()


class Reference:
    """Runs an encoder in ONNX Runtime, and a decoder without a past on the whole text."""

    def __init__(self, *paths):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        self.encoder, self.decoder = (onnxruntime.InferenceSession(p, settings) for p in paths)

    def greedy(self, inputs, prompt, count, suppressed=(), suppressed_first=()):
        """The new tokens, and their log-probabilities."""
        if "input_ids" in inputs:
            inputs = {"attention_mask": np.ones_like(inputs["input_ids"]), **inputs}
        feeds = {STATES: self.encoder.run(None, inputs)[0], MASK: inputs.get("attention_mask")}
        tokens, logprobs = list(prompt), []
        for _ in range(count):
            feeds["input_ids"] = ints(tokens)
            own = {given.name: feeds[given.name] for given in self.decoder.get_inputs()}
            logits = self.decoder.run(["logits"], own)[0][0, -1].astype(float)
            allowed = logits.copy()
            allowed[[*suppressed, *(() if logprobs else suppressed_first)]] = -np.inf
            tokens.append(int(allowed.argmax()))
            logprobs.append(-np.log(np.exp(logits - allowed.max()).sum()))
        return tokens[len(prompt) :], logprobs
