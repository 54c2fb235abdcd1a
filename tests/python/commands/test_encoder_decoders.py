"""`meshc generate --encoder`, against ONNX Runtime."""

import json
import random
import warnings

import numpy as np
import pytest

from decoders import VOCABULARY, ints
from encoder_decoders import FEATURES, MASK, STATES, Reference, decoder, encoder
from harness import error_of, meshc
from models import hosts_text


class Pair:
    def __init__(self, folder):
        self.folder = folder
        self.encoder, self.decoder = folder / "encoder.onnx", folder / "decoder.onnx"

    def save(self, frames=None, **style):
        self.encoder.write_bytes(encoder(style.get("heads", 4), frames).SerializeToString())
        self.decoder.write_bytes(decoder(**style).SerializeToString())
        return self

    def generate(self, lines, given=None, **options):
        path = self.folder / "prompts.jsonl"
        path.write_text("\n".join(json.dumps({"max_tokens": 10, **line}) for line in lines))
        if given:
            np.savez(self.folder / "inputs.npz", **given)
            options["inputs"] = self.folder / "inputs.npz"
        options = {"encoder": self.encoder, "logprobs": 0, **options}
        return meshc("generate", self.decoder, prompts=path, **options)

    def expected(self, lines, given=None):
        reference = Reference(self.encoder, self.decoder)
        return [
            reference.greedy(
                {"input_ids": ints(line["encoder_ids"])} if "encoder_ids" in line else given,
                line["ids"],
                line.get("max_tokens", 10),
            )
            for line in lines
        ]

    def check(self, lines, given=None, expected=None, **options):
        answers = answers_of(self.generate(lines, given, **options))
        expected = expected or self.expected(lines, given)
        for answer, (tokens, logprobs) in zip(answers, expected, strict=True):
            assert answer["ids"] == tokens
            own = [token["logprob"] for token in answer["logprobs"]]
            np.testing.assert_allclose(own, logprobs, atol=2e-4)
        return answers


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


def answers_of(result):
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda line: line["index"])


def random_lines(count, seed=0):
    """All have one start, which fills a page, and so would be shared without an encoder."""
    rng = random.Random(seed)
    lengths = [1, 32, 33, 70] + [rng.randint(2, 100) for _ in range(count)]
    return [
        {
            "ids": list(range(rng.choice([1, 33, 40]))),
            "encoder_ids": rng.choices(range(VOCABULARY), k=length),
        }
        for length in lengths[:count]
    ]


def padded():
    ids = ints([token * 5 % VOCABULARY for token in range(100)])
    mask = np.ones_like(ids)
    mask[0, :35] = mask[0, 50] = mask[0, 63:] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2},
        {"n": 3, "split": "tensor"},
        {"n": 3, "split": "pipeline"},
        pytest.param({"n": 4, "split": "pipeline=2,tensor=2"}, marks=pytest.mark.unsanitized),
        {"n": 2, "split": "data"},
    ],
    ids=str,
)
def test_texts_of_many_lengths_run_together(pair, options):
    lines = [*random_lines(6), {"ids": [3]}]
    answers = pair.save(bias="buckets").check(lines, padded(), json=True, **options)
    assert [answer["cached_tokens"] for answer in answers] == [0] * len(lines)


@pytest.mark.parametrize("rows", ["rows", 45])
def test_a_merged_decoder_of_features(pair, rows):
    given = {"input_features": np.random.default_rng(0).standard_normal((1, FEATURES, 90), "f")}
    lines = [{"ids": [4, 5, 6], "max_tokens": 40}, {"ids": [7]}]
    style = {"frames": 90, "masks": False, "rows": rows}
    expected = pair.save(**style).expected(lines, given)
    pair.save(cache="merged", **style).check(lines, given, expected, draft="lookup")


def test_a_sequence_that_gives_up_its_pages_is_encoded_again(pair):
    lines = [{"ids": [1], "encoder_ids": [first] * 40, "max_tokens": 70} for first in range(3)]
    pair.save().check(lines, cache_tokens=7 * 32)
    message = error_of(pair.generate(lines, cache_tokens=4 * 32, status=1))
    assert "with 64 for the encoder's output, can never fit" in message


def test_the_nearest_configuration_gives_the_end_tokens(tmp_path):
    (tmp_path / "onnx").mkdir()
    pair, lines = Pair(tmp_path / "onnx").save(), [{"ids": [4, 5, 6], "encoder_ids": [7, 8, 9]}]
    ((tokens, _),) = pair.expected(lines)
    first, second = list(dict.fromkeys(tokens))[:2]
    lines.append({**lines[0], "ignore_end_tokens": True})
    (pair.folder / "generation_config.json").write_text("{}")
    for path, ends, end in [
        (tmp_path / "config.json", first, first),
        (pair.folder / "generation_config.json", [VOCABULARY, second], second),
    ]:
        path.write_text(json.dumps({"eos_token_id": ends}))
        ids = [answer["ids"] for answer in answers_of(pair.generate(lines))]
        assert ids == [tokens[: tokens.index(end) + 1], tokens]
    path.write_text('{"eos_token_id": "</s>"}')
    assert 'generation_config.json: the setting "eos' in error_of(pair.generate(lines, status=1))


def test_the_configuration_suppresses_tokens_after_a_whole_start(pair):
    given, start = {"input_ids": ints([7, 8, 9])}, [3, 4, 5, 6]
    reference = Reference(pair.save().encoder, pair.decoder)
    short = reference.greedy(given, start[:3], 10)
    always = [short[0][0], reference.greedy(given, start, 10)[0][0]]
    first = reference.greedy(given, start, 1, always)[0]
    whole = reference.greedy(given, start, 10, always, first)
    config = {"suppress_tokens": always, "begin_suppress_tokens": first, "num_beams": 4}
    config |= {"forced_decoder_ids": [[1, None], [2, 5], [3, 6]], "repetition_penalty": 1.0}
    (pair.folder / "generation_config.json").write_text(json.dumps(config))
    lines = [{"ids": start}, {"ids": start[:3]}, {"ids": start[:3]}]
    lines.append({"ids": start, "temperature": 1, "logit_bias": {always[0]: 1000}})
    result = pair.generate(lines, given)
    *greedy, sampled = (answer["ids"] for answer in answers_of(result))
    assert greedy == [whole[0], short[0], short[0]]
    assert not set(sampled) & set(always)
    assert result.stderr.count("starts with 4 tokens, but a prompt has only 3") == 1
    assert "does not apply num_beams, so" in result.stderr


def test_rules_of_a_configuration_place_the_decoder(pair):
    config = pair.folder / "mesh.txtpb"
    config.write_text(
        'mesh { name: "a" global_device_ids: [0] }\n'
        'mesh { name: "b" mesh_dimensions { name: "tensor" size: 2 } global_device_ids: [2, 1] }\n'
        'place { nodes: "MatMul*" mesh: "b" }\n'
    )
    pair.save().check(random_lines(2), mesh=config)


def test_unequal_ranks_write_the_heads_that_they_read(pair):
    config = pair.folder / "hosts.txtpb"
    config.write_text(hosts_text(1, 3))
    pair.save(bias="buckets").check(random_lines(3), n=2, threads=1, split="tensor", mesh=config)


def test_an_id_that_the_encoder_lacks_fails_its_prompt_alone(pair):
    lines = random_lines(3)
    expected = [tokens for tokens, _ in pair.save().expected(lines)]
    lines[1]["encoder_ids"][5] = VOCABULARY
    answers = answers_of(pair.generate(lines, n=2, split="pipeline", status=3))
    assert [answer["ids"] for answer in answers] == [expected[0], [], expected[2]]
    assert str(VOCABULARY) in answers[1]["error"]


def test_draws_depend_on_the_encoders_input_but_not_on_other_prompts(pair):
    lines = [{"ids": [0], "encoder_ids": [token], "temperature": 1000} for token in (1, 2, 1)]
    first, other, again = (answer["ids"] for answer in answers_of(pair.save().generate(lines)))
    assert first == again
    assert sum(a == b for a, b in zip(first, other, strict=True)) < 3


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        ({"quirk": "mask reversed"}, "depends on the state's length"),
        ({"quirk": "one layer sees padding"}, "does not hide just the encoder's padding"),
        ({"quirk": "sees only the first rows"}, "does not hide just the encoder's padding"),
        ({"quirk": "mean of the states"}, "but not by attention"),
        ({"quirk": "keys of the tokens"}, "but not by attention"),
        ({"quirk": "keys mix the rows"}, "may depend on other tokens"),
        ({"quirk": "sees all"}, "mask is not causal"),
        ({"quirk": "buckets run out", "bias": "buckets"}, "no row for some distances"),
        ({"bias": "distance and key"}, "that attention does not"),
        ({"bias": "distance times key"}, "more than a key's distance or position"),
        ({"cache": "past"}, "give the export's decoder_model_merged.onnx"),
    ],
    ids=str,
)
def test_what_cannot_be_proved_is_refused(pair, style, reason):
    assert reason in error_of(pair.save(**style).generate(random_lines(1), status=1))


def test_bad_inputs_are_refused(pair):
    ids = ints([1, 2, 3])
    for given, reason in [
        (None, 'input "input_ids" is missing'),
        ({"input_ids": ints([1], [2])}, "takes a batch of 1"),
        ({"input_ids": ids[:, :0]}, "is empty"),
        ({"input_ids": ids, "attention_mask": 0 * ids}, "not just zeros"),
        ({"input_ids": ids, "attention_mask": ids}, "must be ones and zeros"),
        ({"input_ids": ids, "attention_mask": ints([1, 1])}, "attention_mask"),
    ]:
        assert reason in error_of(pair.save().generate([{"ids": [0]}], given, status=1))
    assert "--encoder" in error_of(pair.generate([{"ids": [0]}], encoder=None, status=2))
    pair.encoder.write_bytes(encoder(heads=3).SerializeToString())
    assert STATES in error_of(pair.generate(random_lines(1), status=1))


def export_transformers(family, pair):
    """A tiny random model, with the inputs and outputs that Optimum gives it."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "d_model": 24, "pad_token_id": 0}
    if family == "T5":
        sizes |= {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 3}
        sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    else:
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 3, f"{side}_ffn_dim": 32}
        sizes |= {"init_std": 0.4, "bos_token_id": 1, "eos_token_id": 2}
    given = padded()
    if family == "Whisper":
        sizes |= {"num_mel_bins": FEATURES, "max_source_positions": 45}
        given = {"input_features": torch.randn(1, FEATURES, 90).numpy()}
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()

    class Part(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.model, self.forward = model, function

    def encode(*inputs):
        return model.get_encoder()(*inputs).last_hidden_state

    def decode(ids, states, mask=None):
        out = model(decoder_input_ids=ids, encoder_outputs=(states,), attention_mask=mask)
        caches = out.past_key_values.self_attention_cache, out.past_key_values.cross_attention_cache
        layers = [cache.layers[layer] for layer in range(2) for cache in caches]
        return out.logits, *(part for layer in layers for part in (layer.keys, layer.values))

    def export(function, inputs, outputs, path):
        axes = {name: {1: f"{name}_length"} for name in inputs if name != "input_features"}
        options = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(Part(function), tuple(inputs.values()), path, dynamo=False, **options)

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = {name: torch.from_numpy(array) for name, array in given.items()}
        export(encode, inputs, ["last_hidden_state"], pair.encoder)
        own = {"input_ids": torch.tensor([[1, 2, 3]]), STATES: encode(*inputs.values())}
        own |= {MASK: inputs["attention_mask"]} if "attention_mask" in inputs else {}
        export(decode, own, ["logits", *(f"present.{index}" for index in range(8))], pair.decoder)
    return given


@pytest.mark.full
@pytest.mark.parametrize("family", ["T5", "Whisper", "Bart"])
def test_models_of_transformers(pair, family):
    given = export_transformers(family, pair)
    lines = [{"ids": [1], "max_tokens": 40}, {"ids": list(range(35))}]
    pair.check(lines, given)
    pair.check(lines, given, n=2, split="tensor")
