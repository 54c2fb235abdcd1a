"""Models in which data decides shapes, beside ONNX Runtime.

    python bench/cuts.py speed                       # Piper and SSDlite, each input a new one
    python bench/cuts.py check                       # all, on 1, 2 and 3 ranks
    python bench/cuts.py check --models kokoro --ranks 2 --split pipeline

Piper and Kokoro are downloaded, and run without noise. The detectors are torchvision's, with random
weights, and are exported on first use. Their threshold lets 1 in 100 scores through, so that the
number of boxes changes from image to image.

Kokoro takes the phases of a spectrum, which jump from pi to -pi with the last bits of a sum. So its
durations must be equal, but its spectrum only about as near as ONNX Runtime's own is without graph
optimisations. With those phases set to zero, its waveform is compared.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from common import MESHC, ROOT, cpu_name, ort_session, pinned, print_header, print_row, take_turns

sys.path.insert(0, str(MESHC.parent / "python"))
import meshc

Array = NDArray[Any]
TITLES = {
    "piper": "Piper",
    "ssdlite": "SSDlite",
    "kokoro": "Kokoro",
    "rcnn": "Faster R-CNN",
    "phaseless": "Kokoro without phases",
}
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SIDE = 320

# A sentence takes one of each, such as "The old sailor painted a small wooden boat at dawn."
PHRASES = [
    ["ðɪ ˈoʊld sˈeɪlɚ", "maɪ sˈɪstɚ", "ɐ tˈaɪɚd ˌɛndʒɪnˈɪɹ", "ðə nˈeɪbɚz", "ʃiː"],  # noqa: RUF001
    ["pˈeɪntᵻd", "kˈɛɹfəli ɹᵻpˈɛɹd", "sˈoʊld", "nˈɛvɚ nˈoʊɾɪst"],  # noqa: RUF001
    ["ɐ smˈɔːl wˈʊdən bˈoʊt", "ðə ɡˈɑːɹdən ɡˈeɪt", "θɹˈiː bˈaɪsɪkəlz", "ðə klˈɑːk"],  # noqa: RUF001
    ["æt dˈɔːn.", "bᵻfˌoːɹ ðə wˈɪntɚ kˈeɪm.", "lˈæst jˈɪɹ.", "ˌɔn ɐ ɹˈeɪni sˈʌndeɪ."],  # noqa: RUF001
]


def export_detector(name: str, path: Path) -> None:
    import torch
    from torchvision.models import detection

    torch.manual_seed(0)
    make = {
        "ssdlite": detection.ssdlite320_mobilenet_v3_large,
        "rcnn": detection.fasterrcnn_mobilenet_v3_large_320_fpn,
    }[name]
    model = make(weights=None, weights_backbone=None)
    scorer = model.head.classification_head if name == "ssdlite" else model.roi_heads.box_predictor
    logits = []
    hook = scorer.register_forward_hook(lambda _module, _inputs, out: logits.append(out[0]))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    images = list(torch.rand(2, 3, SIDE, SIDE))
    target = {"boxes": torch.tensor([[10.0, 10, 99, 99]]), "labels": torch.tensor([1])}
    with torch.no_grad():
        model.train()(images, [target, target])  # Sets the norms' statistics.
        model.eval()(images[:1])
    hook.remove()
    threshold = logits[-1].softmax(-1)[:, 1:].quantile(0.99).item()
    (model if name == "ssdlite" else model.roi_heads).score_thresh = threshold
    torch.onnx.export(
        model, (images[:1],), path, dynamo=False, opset_version=17, input_names=["image"]
    )


def expose_durations(path: Path, keeps_phases: bool) -> None:
    """Saves Kokoro with each phoneme's number of frames as a second output."""
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    (durations,) = (node.output[0] for node in model.graph.node if node.op_type == "Clip")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(durations))
    if not keeps_phases:
        nodes = {
            node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node
        }
        nodes["Where_1"].op_type = "Sub"
        nodes["Where_1"].input[:] = 2 * [nodes["Sqrt"].output[0]]
    onnx.save(model, path)


def model_path(name: str, folder: Path) -> Path:
    if name == "piper":
        return Path(hf_hub_download(*PIPER))
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if name in ("kokoro", "phaseless"):
            expose_durations(path, name == "kokoro")
        else:
            export_detector(name, path)
    return path


def make_requests(name: str, count: int) -> list[dict[str, Array]]:
    """All different."""
    rng = np.random.default_rng(0)
    if name in ("ssdlite", "rcnn"):
        return [{"image": rng.random((3, SIDE, SIDE), np.float32)} for _ in range(count)]
    sizes = [len(choices) for choices in PHRASES]
    picks = np.unravel_index(rng.choice(np.prod(sizes), count, replace=False), sizes)
    sentences = [
        " ".join(choices[i] for choices, i in zip(PHRASES, pick, strict=True))
        for pick in zip(*picks, strict=True)
    ]
    if name != "piper":
        tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text())
        vocabulary = tokenizer["model"]["vocab"]
        return [
            {
                "input_ids": np.array([[0, *(vocabulary[c] for c in sentence), 0]]),
                "style": np.zeros((1, 256), np.float32),
                "speed": np.ones(1, np.float32),
            }
            for sentence in sentences
        ]
    config = json.loads(Path(hf_hub_download(PIPER[0], PIPER[1] + ".json")).read_text())
    texts = ["^_" + "_".join(sentence) + "_$" for sentence in sentences]
    return [
        {
            "input": np.array([[config["phoneme_id_map"][c][0] for c in text]]),
            "input_lengths": np.array([len(text)]),
            "scales": np.array([0, 1, 0], np.float32),
        }
        for text in texts
    ]


def spectrogram(wave: Array) -> Array:
    frames = np.lib.stride_tricks.sliding_window_view(wave.ravel(), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def difference(name: str, got: Sequence[Array], wanted: Sequence[Array]) -> float:
    if [x.shape for x in got] != [x.shape for x in wanted] or not wanted[0].size:
        return np.inf
    if name in ("piper", "kokoro", "phaseless"):
        ours, theirs = (spectrogram(x[0]) if name == "kokoro" else x[0] for x in (got, wanted))
        distance = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        return distance if all(map(np.array_equal, got[1:], wanted[1:])) else np.inf
    # Detections of nearly equal scores may swap places. Each is a box, a score and a label.
    ours, theirs = np.column_stack(list(got)), np.column_stack(list(wanted))
    distances = np.abs(ours[:, None] - theirs[None]).max(-1)
    return float(max(distances.min(0).max(), distances.min(1).max()))


def check(name: str, path: Path, arguments: argparse.Namespace) -> bool:
    requests = make_requests(name, arguments.count or 2)
    peer = ort_session(path, arguments.threads[0])
    expected = [peer.run(None, feeds) for feeds in requests]

    def farthest(session: Any) -> float:
        pairs = zip(requests, expected, strict=True)
        return max(difference(name, session.run(None, feeds), wanted) for feeds, wanted in pairs)

    allowed = 1e-3 if name == "piper" else 1e-2
    if name == "kokoro":
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        allowed = 1.5 * farthest(onnxruntime.InferenceSession(path, settings))
    agrees = True
    for ranks in arguments.ranks:
        with meshc.InferenceSession(path, ranks=ranks, split=arguments.split) as session:
            found = farthest(session)
        print_row([TITLES[name], ranks, f"{found:.2g}", f"{allowed:.2g}"])
        agrees &= found <= allowed
    return agrees


def speed(name: str, path: Path, threads: int, count: int) -> None:
    """The first request loads the weights, and is not counted."""
    with pinned(threads), meshc.InferenceSession(path, ranks=1, threads=threads) as session:
        runtimes = [session, ort_session(path, threads)]
        times, _ = take_turns(runtimes, make_requests(name, count + 1), per_turn=3)
    ours, theirs = (series[1:] for series in times)
    cells = [f"{min(series):.1f} / {statistics.median(series):.1f}" for series in (ours, theirs)]
    print_row([TITLES[name], threads, *cells, f"{sum(theirs) / sum(ours):.2f}x"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=["speed", "check"], default="speed")
    parser.add_argument("--models", nargs="+", choices=TITLES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--split")
    parser.add_argument("--count", type=int, help="requests for each model")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "models")
    arguments = parser.parse_args()
    if arguments.part == "check":
        print_header(["Model", "Ranks", "Largest difference", "Allowed"])
        names = arguments.models or TITLES
        verdicts = [check(name, model_path(name, arguments.cache), arguments) for name in names]
        return 0 if all(verdicts) else 1
    print(cpu_name())
    print_header(["Model", "Cores", "meshc, best / median ms", "ONNX Runtime", "Speed-up"])
    for name in arguments.models or ["piper", "ssdlite"]:
        path = model_path(name, arguments.cache)
        for threads in arguments.threads:
            speed(name, path, threads, arguments.count or 20)
    return 0


if __name__ == "__main__":
    sys.exit(main())
