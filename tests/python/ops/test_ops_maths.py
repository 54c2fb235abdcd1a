"""Einsum, determinants, losses, Fourier transforms and n-grams."""

import numpy as np
import pytest

from harness import Graph, run
from models import ints
from op_checks import assert_refused, between, by_evaluator, check, check_alone, floats, pick


def random_equation(rng):
    sizes = dict(zip("abcDE", rng.permutation([1, 2, 3, 4, 5]), strict=True))
    terms = [
        "".join(rng.choice(list(sizes), between(rng, 0, 4))) for _ in range(between(rng, 1, 3))
    ]
    shapes = [[sizes[letter] for letter in term] for term in terms]
    used = sorted(set("".join(terms)))
    result = "".join(rng.permutation(used)[: between(rng, 0, len(used))])
    if rng.random() < 0.4:
        result = "..." + result
        for i, term in enumerate(terms):
            at = between(rng, 0, len(term))
            terms[i] = term[:at] + "..." + term[at:]
            shapes[i][at:at] = pick(rng, [], [2], [3, 1], [3, 2])
    return " , ".join(terms) + pick(rng, "", "->" + result, "->" + result), shapes


def test_einsum(rng):
    g, expected = Graph(28), {}
    cases = [random_equation(rng) for _ in range(100)]
    cases += [("ij,jk", [(2, 1), (3, 4)]), ("ij,jk", [(2, 0), (0, 4)]), ("iji->j", [(0, 2, 0)])]
    for equation, shapes in cases:
        dtype = pick(rng, np.float32, np.float32, np.float64, np.int64, np.int8)
        arrays = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
        name = g.output(g.Einsum(*map(g.input, arrays), equation=equation))
        expected[name] = np.einsum(equation, *arrays)
    check(g, expected)


def test_linear_algebra(rng):
    g, expected = Graph(29), {}
    singular, swapped = np.ones((3, 3)), np.eye(4)[[1, 0, 2, 3]]
    for x in [floats(rng, 4, 2, 5, 5), floats(rng, 1, 1), floats(rng, 4, 0, 0), singular, swapped]:
        expected[g.output(g.Det(g.input(x)))] = np.linalg.det(x)
    for rows, turned in [(0, 0), (2, 0), (2, 1), (9, 0), (9, 1)]:
        x, weights, bias = floats(rng, rows, 3), floats(rng, 5, 3, 4), floats(rng, 5, 4)
        chosen = rng.integers(0, 5, (rows, 2), np.int32)
        stored = weights.swapaxes(1, 2) if turned else weights
        y = g.output(g.GroupedMatMul(g.input(x), stored, g.input(chosen), bias, transB=turned))
        expected[y] = np.einsum("mk,mskn->msn", x, weights[chosen]) + bias[chosen]
    check(g, expected)


def test_losses(rng):
    g = Graph(13)
    for extra in [(), (3,), (2, 3)]:
        for reduction in ["mean", "sum", "none"]:
            ignored = pick(rng, None, -100, 2)
            targets = rng.choice([0, 1, 2, 3, ignored or 4], (7, *extra))
            operands = [g.input(floats(rng, 7, 5, *extra)), g.input(targets)]
            operands += pick(rng, [], [rng.random(5, "f")])
            attributes = {"reduction": reduction, "ignore_index": ignored}
            g.output(g.NegativeLogLikelihoodLoss(*operands, **attributes))
            g.output(*g.SoftmaxCrossEntropyLoss(*operands, results=2, **attributes))
    check(g)


def test_running_sums_of_logarithms(rng):
    g, expected = Graph(29), {}
    x = 300 * floats(rng, 4, 37)
    x[0, :3], x[1, 5:7], x[2, 9] = -np.inf, np.inf, np.nan
    for axis in [0, -1]:
        with np.errstate(invalid="ignore"):
            sums = np.logaddexp.accumulate(x, axis)
        expected[g.output(g.LogCumSumExp(g.input(x), axis=axis))] = sums
    check_alone(g, expected)


@pytest.mark.parametrize("opset", [17, 20])
def test_fourier_transforms(rng, opset):
    g, expected = Graph(opset), {}
    transforms = {
        (0, 0): np.fft.fft,
        (0, 1): np.fft.rfft,
        (1, 0): np.fft.ifft,
        (1, 1): np.fft.irfft,
    }
    for length in [None, 1, 2, 7, 12, 16, 400]:
        for (inverse, onesided), transform in transforms.items():
            axis, parts = between(rng, 1, 2), 1 + inverse if onesided else between(rng, 1, 2)
            x = floats(rng, 4, 9, 8, parts, dtype=pick(rng, np.float32, np.float64))
            y = transform(x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0], length, axis)
            operands = [g.input(x), length and np.int64(length)]
            attributes = {"inverse": inverse, "onesided": onesided}
            if opset == 17:
                attributes["axis"] = axis
            else:
                operands.append(np.int64(axis - 4))
            parts = [y] if inverse and onesided else [y.real, y.imag]
            expected[g.output(g.DFT(*operands, **attributes))] = np.stack(parts, -1).astype(x.dtype)
    (check if opset == 20 else check_alone)(g, expected)


@pytest.mark.parametrize("opset", [17, 29])
def test_spectrograms(rng, opset):
    g = Graph(opset)
    signal = g.input(floats(rng, 4, 100, 1))
    for op in ["HannWindow", "HammingWindow", "BlackmanWindow"]:
        for periodic in [0, 1]:
            length, step = np.int64(between(rng, 2, 40)), np.int64(between(rng, 1, 30))
            window = g.output(g.op(op, length, periodic=periodic))
            g.output(g.STFT(signal, step, window, onesided=periodic))
            g.output(g.STFT(signal, step, None, length))
            edges = np.float32(between(rng, 0, 300)), np.float32(between(rng, 3000, 8000))
            g.output(g.MelWeightMatrix(step, 8 * length, np.int64(16000), *edges))
    check_alone(g, by_evaluator(g))


def test_ngrams(rng):
    g = Graph(9)
    pairs, triples = rng.permutation(9)[:5], rng.permutation(27)[:6]
    pool = [0, 2, *np.transpose(np.unravel_index(pairs, (3, 3))).ravel()]
    pool += [*np.transpose(np.unravel_index(triples, (3, 3, 3))).ravel()]
    for shape in [(1,), (2,), (12,), (4, 15), (4, 3)] * 3:
        shortest = between(rng, 1, 3)
        attributes = {
            "mode": pick(rng, "TF", "IDF", "TFIDF"),
            "min_gram_length": shortest,
            "max_gram_length": between(rng, shortest, 3),
            "max_skip_count": pick(rng, 0, 1, 50),
            "pool_int64s": pool,
            "ngram_counts": [0, 2, 12],
            "ngram_indexes": rng.permutation(13),
            "weights": rng.random(13).tolist(),
        }
        g.output(g.TfIdfVectorizer(g.input(rng.integers(0, 3, shape, np.int32)), **attributes))
    check(g)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("Einsum", [(2, 3), (4, 2)], {"equation": "ij,jk"}, "same subscript"),
        ("Einsum", [(2, 3), (3, 2)], {"equation": "ij"}, "1 terms for 2 inputs"),
        ("Einsum", [(2, 3)], {"equation": "ijk"}, "do not fit input 0"),
        ("Einsum", [(2, 3)], {"equation": "ij->ii"}, "distinct"),
        ("Einsum", [(2, 3)], {"equation": "ij,k"}, "goes on with"),
        ("Det", [(2, 3)], {}, "square"),
        ("NegativeLogLikelihoodLoss", [(2, 3), ints(0, 1, 2)], {}, "must be i64[2]"),
        ("DFT", [(1, 4, 3)], {}, "1 (real) or 2 (complex)"),
        ("DFT", [(1, 4, 1), np.int64(2**40)], {}, "must be from 1 to"),
        ("STFT", [(1, 8, 1), np.int64(0), (4,)], {}, "0 apart"),
        ("HannWindow", [np.int64(2**40)], {}, "the limit is"),
    ],
)
def test_refusals(op, inputs, attributes, words):
    assert_refused(op, inputs, attributes, words)


@pytest.mark.parametrize(("length", "turn"), [(20, np.pi), (16, -np.pi)])
def test_the_exported_phase_of_a_negative_mean(rng, length, turn):
    """PyTorch's `angle` gives pi. Its export gives that in ONNX Runtime for some lengths only."""
    g = Graph()
    signal = g.input(-1 - rng.random((1, 200, 1), np.float32) / 100)
    window = np.hanning(length + 1)[:-1].astype(np.float32)
    first_bin = g.Gather(g.STFT(signal, np.int64(5), window, np.int64(length)), np.int64(0), axis=2)
    real, imaginary = (g.Gather(first_bin, np.int64(part), axis=2) for part in range(2))
    slope, pi = g.Atan(g.Div(imaginary, real)), np.float32(np.pi)
    is_above = g.Greater(imaginary, np.float32(0))
    g.output(g.Where(is_above, g.Add(slope, pi), g.Sub(slope, pi), results=["phase"]))
    np.testing.assert_allclose(run(g.model(), g.feeds)["phase"], turn, rtol=1e-6)
    check_alone(g)
