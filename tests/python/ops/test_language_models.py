"""Each family of language models, from a folder and from GGUF, against a NumPy decoder; and that
decoder against transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest

from harness import assert_close, meshc, on_model, refusal, run
from language_models import random_model

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 6.0, 8.0],
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 7}

# A family, its settings, and how it is split for its folder and for its GGUF file.
CASES = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL}, (1, "auto"), (3, "tensor")),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}, (2, "spatial"), (1, "auto")),
    "mistral": ("mistral", {"num_key_value_heads": 1}, (2, "tensor"), (1, "auto")),
    "mixtral": ("mixtral", {}, (3, "tensor"), (2, "data")),
    "qwen2": ("qwen2", {"rope_scaling": YARN}, (1, "auto"), (2, "pipeline")),
    "qwen3": ("qwen3", {}, (1, "auto"), (4, "data=2,tensor=2")),
    "qwen3_moe": ("qwen3_moe", {}, (2, "pipeline"), (5, "tensor")),
    "gemma3": (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 5.0},
        (3, "pipeline"),
        (1, "auto"),
    ),
    "phi3": (
        "phi3",
        {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75, **ORIGINAL},
        (1, "auto"),
        (2, "tensor"),
    ),
    # GGUF cannot state these.
    "late windows": ("qwen2", {**WINDOWS, "max_window_layers": 1}, (1, "auto"), None),
    "some experts": (
        "qwen3_moe",
        {**WINDOWS, "mlp_only_layers": [0], "norm_topk_prob": False},
        (1, "auto"),
        None,
    ),
}
IDS = np.random.default_rng(0).integers(0, 211, (2, 37))


def model_of(case):
    return random_model(CASES[case][0], **CASES[case][1])


@pytest.fixture
def torch():
    """On one thread, since tests run side by side."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


def check_logits(path, expected, ids=IDS, **options):
    assert_close(run(path, {"input_ids": ids}, **options), {"logits": expected}, 1e-4, 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_logits(tmp_path, case):
    *_, for_folder, for_gguf = CASES[case]
    index = list(CASES).index(case)
    model = model_of(case).stored_as(["bf16", "f32", "f16"][index % 3])
    expected = model.logits(IDS)
    folder = model.save_folder(tmp_path, shards=1 + index % 2)
    check_logits(folder, expected, n=for_folder[0], split=for_folder[1])
    if for_gguf:
        path = model.save_gguf(tmp_path / "m.gguf", parts=2 - index % 2)
        check_logits(path, expected, n=for_gguf[0], split=for_gguf[1])


def generate(path, prompts, count, **options):
    file = path.parent / "prompts.jsonl"
    file.write_text("".join(json.dumps({"ids": p, "max_tokens": count}) + "\n" for p in prompts))
    answers = map(json.loads, meshc("generate", path, prompts=file, **options).stdout.splitlines())
    return [answer["ids"] for answer in sorted(answers, key=lambda answer: answer["index"])]


def check_tokens(model, path, **options):
    """Both sequences pass every window, and the end of a page."""
    prompts = [IDS[0, :3].tolist(), IDS[1, :29].tolist()]
    for prompt, tokens in zip(prompts, generate(path, prompts, 35, **options), strict=True):
        assert len(tokens) == 35 and model.shortfall(prompt, tokens) < 0.02


@pytest.mark.parametrize(
    ("case", "form", "ranks", "split"),
    [
        ("llama3", "folder", 5, "tensor"),
        ("biased", "gguf", 1, "auto"),
        ("mistral", "gguf", 2, "pipeline"),
        ("mixtral", "gguf", 4, "pipeline=2,tensor=2"),
        ("qwen2", "folder", 3, "tensor"),
        ("qwen3", "folder", 1, "auto"),
        ("qwen3_moe", "folder", 2, "tensor"),
        ("gemma3", "gguf", 2, "tensor"),
        ("phi3", "folder", 1, "auto"),
        *(
            pytest.param(*row, marks=pytest.mark.full)
            for row in [
                ("llama3", "gguf", 3, "pipeline"),
                ("biased", "folder", 4, "tensor"),
                ("mistral", "folder", 3, "tensor"),
                ("mixtral", "folder", 5, "tensor"),
                ("qwen2", "gguf", 5, "pipeline"),
                ("qwen3", "gguf", 4, "tensor"),
                ("qwen3_moe", "gguf", 3, "pipeline"),
                ("gemma3", "folder", 4, "pipeline"),
                ("phi3", "gguf", 5, "tensor"),
                ("late windows", "folder", 2, "auto"),
                ("some experts", "folder", 3, "auto"),
            ]
        ),
    ],
)
def test_greedy_tokens(tmp_path, case, form, ranks, split):
    model, path = model_of(case), tmp_path / "model"
    path = model.save_folder(path) if form == "folder" else model.save_gguf(path)
    check_tokens(model, path, n=ranks, split=split)


@pytest.mark.parametrize(
    ("family", "kind", "stacks", "ranks"),
    [("phi3", "q4_0", True, 3), ("qwen3_moe", "q8_0", True, 2), ("mixtral", "q5_1", False, 1)],
)
def test_quantised_logits(tmp_path, family, kind, stacks, ranks):
    model = random_model(family).stored_as(kind)
    path = model.save_gguf(tmp_path / "m.gguf", stacks=stacks)
    check_logits(path, model.logits(IDS), n=ranks, split="tensor", activations="f32")


def test_longrope_follows_the_context(tmp_path):
    model, ids = model_of("phi3"), np.tile(IDS[:1], 2)
    check_logits(model.save_folder(tmp_path), model.logits(ids), ids, context=100)
    check_logits(model.save_gguf(tmp_path / "m.gguf"), model.logits(ids), ids, context=100)


def test_a_factor_that_cancels_the_gain_of_yarn(tmp_path):
    """As in DeepSeek-R1-0528-Qwen3. GGUF has one key for that factor and for the gain itself."""
    model, factor = model_of("qwen2"), 1 / (1 + 0.1 * np.log(YARN["factor"]))
    expected = replace(
        model, config=model.config | {"rope_scaling": YARN | {"attention_factor": 1}}
    )
    expected = expected.logits(IDS)
    assert np.abs(expected - model.logits(IDS)).max() > 0.01
    damped = model.config | {"rope_scaling": YARN | {"attn_factor": factor}}
    check_logits(replace(model, config=damped).save_folder(tmp_path), expected)
    for stated in factor, 1.0:
        metadata = {"qwen2.rope.scaling.yarn_attn_factor": float(stated)}
        check_logits(model.save_gguf(tmp_path / "m.gguf", metadata=metadata), expected)


def test_a_scaling_added_to_a_newer_file_keeps_its_base(tmp_path):
    model = random_model("qwen3", rope_scaling=YARN, rope_theta=100.0)
    config = model.config | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    del config["rope_theta"]
    check_logits(replace(model, config=config).save_folder(tmp_path), model.logits(IDS))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_whole_gemma(tmp_path, prefix):
    text = model_of("gemma3")
    weights = {name.replace("model.", prefix): x for name, x in text.weights.items()}
    weights["vision_tower.vision_model.post_layernorm.weight"] = np.ones(8, np.float32)
    config = {"model_type": "gemma3", "text_config": text.config, "vision_config": {}}
    check_logits(
        replace(text, config=config, weights=weights).save_folder(tmp_path), text.logits(IDS)
    )


def test_a_plan_needs_no_other_file(tmp_path):
    model, plan = model_of("mixtral").stored_as("bf16"), tmp_path / "m.plan"
    folder = model.save_folder(tmp_path / "folder", shards=2)
    on_model("compile", folder, {"input_ids": IDS}, n=2, split="tensor", o=plan)
    folder.rename(tmp_path / "gone")
    check_logits(plan, model.logits(IDS))


def test_a_tensor_split_shares_the_experts_and_sums_twice_a_layer(tmp_path):
    model = random_model("qwen3_moe", moe_intermediate_size=320, num_experts=16)
    path = model.save_gguf(tmp_path / "m.gguf")
    words = "--dim", "batch=1", "--dim", "seq=1", "--json"
    report = json.loads(meshc("explain", path, *words, n=5, split="tensor").stdout)
    assert max(rank["weight_bytes"] for rank in report["ranks"]) < 0.25 * path.stat().st_size
    sums = [t for t in report["transfers"] if t["kind"] not in ["input", "output"]]
    assert [t["kind"] for t in sums] == 4 * ["reduce"]
    assert all(t["bytes"] <= 5 * 4 * model.weights["model.norm.weight"].nbytes for t in sums)


def test_weights_and_layers_have_the_files_names(tmp_path):
    model = model_of("mixtral")
    path, name = model.save_folder(tmp_path), "model.layers.0.self_attn.q_proj.weight"
    outputs = run(path, {"input_ids": IDS}, output="model.layers.1", grad="*0.self_attn.q_*")
    logits = model.linear("lm_head", model.norm("model.norm", outputs["model.layers.1"]))
    np.testing.assert_allclose(logits, model.logits(IDS), atol=1e-4)
    assert outputs[f"{name}.grad"].shape == model.weights[name].shape


def test_check_compares_a_split_with_one_rank(tmp_path):
    folder = model_of("gemma3").save_folder(tmp_path)
    assert "logits" in on_model("check", folder, {"input_ids": IDS}, n=2, split="tensor").stdout
    long = {"input_ids": np.zeros((1, 513), np.int64)}
    assert "513 tokens is longer than the context of 512" in refusal(folder, long)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_transformers_agrees(tmp_path, torch, case):
    """With the NumPy decoder; and with meshc, on the files as transformers saves them again."""
    import transformers

    model, ids = model_of(case), np.tile(IDS[:1], 2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.save_folder(tmp_path / "ours"), attn_implementation="eager"
    )
    with torch.no_grad():
        short, long = (theirs(torch.from_numpy(x)).logits.numpy() for x in (IDS, ids))
    np.testing.assert_allclose(model.logits(IDS), short, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(model.logits(ids), long, rtol=1e-4, atol=1e-4)
    theirs.save_pretrained(tmp_path / "theirs")
    check_logits(tmp_path / "theirs", short)


@pytest.mark.full
def test_the_published_smollm2(tmp_path, torch):
    import transformers
    from huggingface_hub import hf_hub_download

    folder = tmp_path / "model"
    folder.mkdir()
    for file in ["config", "generation_config", "tokenizer", "tokenizer_config", "model"]:
        file += ".safetensors" if file == "model" else ".json"
        (folder / file).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        logits = theirs(**ids).logits.numpy()
        reply = theirs.generate(**ids, do_sample=False, max_new_tokens=40)[0, logits.shape[1] :]
    assert tokenizer.decode(reply).endswith("Paris.<|im_end|>")

    outputs = run(folder, {"input_ids": ids.input_ids.numpy()}, n=2, split="pipeline")
    assert_close(outputs, {"logits": logits}, atol=1e-3)
    tokens = generate(folder, ids.input_ids.tolist(), 40, n=4, split="tensor")
    assert tokens == [reply.tolist()]
