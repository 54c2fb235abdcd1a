"""`meshc generate --prompts`: sampling and batching, against NumPy."""

import json
import random
import re

import numpy as np
import pytest

from decoders import decoder, greedy_tokens
from harness import SYNC_SENDS, error_of, launcher_is_hydra, meshc, save_model
from hosts import Hosts
from language_models import random_model, softmax

MODEL = random_model()
VOCABULARY = MODEL["vocab_size"]
PROMPT = [5, 17, 3, 88, 41]
ROUNDING = 0.02  # Of logits, by a cache in 16 bits.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODEL.save_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(tmp_path, folder):
    def run(lines, model=folder, **options):
        path = tmp_path / "prompts.jsonl"
        text = lines if isinstance(lines, str) else "\n".join(map(json.dumps, lines))
        path.write_bytes(text.encode())
        return meshc("generate", model, prompts=path, **options)

    return run


def answers_of(result):
    answers = sorted(map(json.loads, result.stdout.splitlines()), key=lambda line: line["index"])
    assert [line["index"] for line in answers] == list(range(len(answers)))
    return answers


def ids_of(result):
    return [line["ids"] for line in answers_of(result)]


def logits_at(prompt, tokens):
    return MODEL.logits([prompt + tokens])[0, len(prompt) - 1 : -1].astype(np.float64)


def assert_logprobs(prompt, answer):
    """They show that each token saw the right keys and values, however it was drawn."""
    expected = np.log(softmax(logits_at(prompt, answer["ids"])))
    for row, token, given in zip(expected, answer["ids"], answer["logprobs"], strict=True):
        assert abs(given["logprob"] - row[token]) < ROUNDING
        for best, (other, logprob) in zip(np.sort(row)[::-1], given["alternatives"], strict=False):
            assert max(abs(logprob - row[other]), abs(logprob - best)) < ROUNDING


def assert_nearly_all_equal(first, second):
    """Rounding may tip a near tie, after which a sequence goes another way."""
    assert sum(a != b for a, b in zip(first, second, strict=True)) <= 1 + len(first) // 100


# ---- Sampling


def chances(logits, temperature=1, top_k=None, top_p=1, min_p=0):
    p = softmax(logits / temperature)
    order = np.argsort(-p)[:top_k]
    kept = p[order] / p[order].sum()
    order = order[(np.cumsum(kept) - kept < top_p) & (kept >= min_p * kept[0])]
    p[np.setdiff1d(np.arange(len(p)), order)] = 0
    return p / p.sum()


FILTERS = [
    {"temperature": 1},
    {"temperature": 0.4},
    {"top_k": 5},
    {"top_k": 100, "temperature": 3},
    {"top_p": 0.3},
    {"top_p": 0.8, "temperature": 1.5},
    {"min_p": 0.2},
    {"top_k": 12, "top_p": 0.6},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.1, "temperature": 0.8},
]


def test_tokens_come_with_their_probabilities_on_any_split(generate):
    n, logits = 1500, logits_at(PROMPT, [0])[0]
    lines = [{"ids": PROMPT, "seed": seed, **each} for seed in range(n) for each in FILTERS]
    drawn = ids_of(generate(lines, max_tokens=1))
    for index, settings in enumerate(FILTERS):
        counts = np.bincount(np.ravel(drawn[index :: len(FILTERS)]), minlength=VOCABULARY)
        p = chances(logits, **settings)
        assert not counts[p == 0].any(), settings
        assert counts[n * p > 15].all(), settings
        chi_square, freedom = (
            ((counts - n * p)[p > 0] ** 2 / (n * p[p > 0])).sum(),
            (p > 0).sum() - 1,
        )
        assert chi_square < freedom + 5 * (2 * freedom) ** 0.5, settings
    split = generate(lines[:900], max_tokens=1, n=3, split="tensor", env=SYNC_SENDS)
    assert_nearly_all_equal(ids_of(split), drawn[:900])


def test_a_seed_draws_afresh_for_each_prompt_and_position(generate):
    lines = [{"ids": [token], "max_tokens": 2} for token in range(VOCABULARY)]
    drawn = np.array(ids_of(generate(lines, temperature=1e6)))
    assert len(set(drawn[:, 0])) > 100
    assert (drawn[:, 0] == drawn[:, 1]).sum() < 8


def adjusted(logits, prompt, new, repetition=1, presence=0, frequency=0, bias=None):
    seen, counts = np.unique(prompt + new), np.bincount(np.int64(new), minlength=len(logits))
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
    for token, amount in (bias or {}).items():
        logits[token] += amount
    return logits - presence * (counts > 0) - frequency * counts


@pytest.mark.parametrize("options", [{}, {"n": 2, "split": "tensor", "draft": "lookup"}])
def test_penalties_and_log_probabilities(generate, options):
    prompt, count = list(range(0, 200, 3)), 60
    cases = [
        {},
        {"repetition": 3},
        {"presence": -1.5},
        {"frequency": 0.7, "presence": -3},
        {"bias": {7: 4, 200: 5}, "frequency": 0.3},
        {"repetition": 0.5, "presence": 1, "frequency": 0.2, "bias": {3: 2, 201: 3}},
    ]
    lines = [
        {"ids": prompt, "logprobs": 4 * index}
        | {"logit_bias" if key == "bias" else f"{key}_penalty": x for key, x in case.items()}
        for index, case in enumerate(cases)
    ]
    answers = answers_of(generate(lines, max_tokens=count, **options))
    assert len({tuple(answer["ids"]) for answer in answers}) == len(cases)
    for line, case, answer in zip(lines, cases, answers, strict=True):
        tokens = answer["ids"]
        assert_logprobs(prompt, answer)
        assert [len(each["alternatives"]) for each in answer["logprobs"]] == [
            line["logprobs"]
        ] * count
        for i, row in enumerate(logits_at(prompt, tokens)):
            scores = adjusted(row, prompt, tokens[:i], **case)
            assert scores[tokens[i]] > scores.max() - 2 * ROUNDING, (case, i)


def test_penalties_on_many_distinct_tokens(generate, tmp_path):
    model = random_model(vocab_size=300, num_hidden_layers=1).save_folder(tmp_path / "model")
    (tokens,) = ids_of(generate([{"ids": [0]}], model, max_tokens=300, presence_penalty=100))
    assert sorted(tokens) == list(range(300))


def test_end_tokens(generate, tmp_path):
    tokens = MODEL.greedy(PROMPT, 8)
    assert len(set(tokens[:6])) == 6
    model = random_model(eos_token_id=[tokens[5], tokens[3]]).save_folder(tmp_path / "model")
    lines = [{}, {"end_tokens": [tokens[1]]}, {"ignore_end_tokens": True}, {"max_tokens": 4}]
    lines = [{"ids": PROMPT, **line} for line in lines]
    answers = answers_of(generate(lines, model, max_tokens=8, json=True))
    assert [(answer["ids"], answer["finish_reason"]) for answer in answers] == [
        (tokens[:4], "end"),
        (tokens[:2], "end"),
        (tokens, "length"),
        (tokens[:4], "end"),
    ]


@pytest.mark.skipif(launcher_is_hydra(), reason="MPICH does not count the bytes that it sends")
def test_logits_stay_on_their_ranks(generate, tmp_path):
    """By Open MPI's own count, a token's bytes are its activations and little else."""
    model = random_model(vocab_size=5000, num_hidden_layers=1).save_folder(tmp_path / "model")

    def bytes_sent(count):
        prefix = tmp_path / f"traffic{count}"
        settings = {"enable": 1, "enable_output": 3, "filename": prefix}
        env = {f"OMPI_MCA_pml_monitoring_{key}": str(value) for key, value in settings.items()}
        env["OMPI_MCA_pml"] = "ob1,monitoring"
        options = {"n": 2, "split": "tensor", "peer_timeout": 3600}
        generate([{"ids": [1], "max_tokens": count}], model, env=env, **options)
        text = "".join(path.read_text() for path in tmp_path.glob(f"{prefix.name}.*"))
        return sum(map(int, re.findall(r"^[EI]\t\d+\t\d+\t(\d+) bytes", text, re.M)))

    activations = 3 * 2 * MODEL["hidden_size"] * 4
    assert 0 < (bytes_sent(102) - bytes_sent(2)) / 100 < activations + 1000


# ---- Batching


def random_lines(rng, count):
    stems = [[rng.randrange(VOCABULARY) for _ in range(300)] for _ in range(2)]
    return [
        {
            "ids": rng.choice(stems)[: rng.choice([0, 31, 32, 33, 64, 100, 290])]
            + [rng.randrange(VOCABULARY) for _ in range(rng.choice([1, 1, 7, 30]))],
            "max_tokens": rng.choice([1, 2, 30, 60]),
            "logprobs": 0,
            **rng.choice([{}, {"temperature": 0.7, "seed": 3}, {"top_p": 0.5}]),
        }
        for _ in range(count)
    ]


def test_neighbours_splits_and_drafts_change_no_token(generate, tmp_path, subtests):
    lines = random_lines(random.Random(0), 14)
    first = answers_of(generate(lines))
    for line, answer in zip(lines, first, strict=True):
        assert len(answer["ids"]) == line["max_tokens"]
        assert_logprobs(line["ids"], answer)
    draft = MODEL.stored_as("q4_0").save_gguf(tmp_path / "draft.gguf")
    for options in [
        {"cache_tokens": 384},
        {"cache_tokens": 384, "draft": draft, "threads": 2},
        {"cache_tokens": 500, "n": 2, "split": "pipeline", "draft": "lookup", "env": SYNC_SENDS},
        {"n": 4, "split": "pipeline=2,tensor=2", "memory_limit": "64M"},
    ]:
        with subtests.test(options=str(options)):
            answers = answers_of(generate(lines[::-1], **options))[::-1]
            for line, answer in zip(lines, answers, strict=True):
                assert_logprobs(line["ids"], answer)
            assert_nearly_all_equal(*([each["ids"] for each in run] for run in (first, answers)))


@pytest.mark.parametrize("options", [{}, {"n": 2, "split": "pipeline"}])
def test_long_prompts_hold_no_sequence_up(generate, options):
    lines = [{"ids": [1], "max_tokens": 4}] + [{"ids": [token] * 500} for token in range(6)]
    result = generate(lines, max_tokens=1, **options)
    assert [json.loads(line)["index"] for line in result.stdout.splitlines()].index(0) <= 3


def test_a_plan_on_hosts(folder, tmp_path):
    plan, path = tmp_path / "model.plan", tmp_path / "prompts.jsonl"
    meshc("compile", folder, o=plan, n=2, split="pipeline", dim=["batch=1", "seq=3"])
    lines = random_lines(random.Random(1), 6)
    path.write_text("\n".join(map(json.dumps, lines)))
    with Hosts(2) as hosts:
        options = {"n": 2, "hostfile": hosts.env["HOSTS_FILE"], "draft": folder}
        result = hosts.meshc("generate", plan, prompts=path, **options)
    assert "has no effect" not in result.stderr
    for line, answer in zip(lines, answers_of(result), strict=True):
        assert_logprobs(line["ids"], answer)


def test_a_common_prefix_is_computed_once(generate):
    stem = [token * 7 % VOCABULARY for token in range(400)]
    prompts = [[*stem, 1], [*stem, 2], stem[:64], stem[:70], [1, *stem[1:]]]
    answers = answers_of(generate([{"ids": ids} for ids in prompts], max_tokens=3, json=True))
    assert [answer["cached_tokens"] for answer in answers] == [0, 384, 32, 64, 0]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert MODEL.shortfall(prompt, answer["ids"]) < ROUNDING


def test_one_prompt_with_its_time_and_log_probabilities(folder, tmp_path):
    (tmp_path / "prompt.txt").write_text(json.dumps(PROMPT))
    options = {"prompt_ids": tmp_path / "prompt.txt", "max_tokens": 3, "logprobs": 2}
    result = meshc("generate", folder, json=True, **options)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert ["prompt_ms" in line for line in lines] == [True, False, False]
    assert 0 < lines[0]["prompt_ms"] < lines[0]["ms"]
    assert_logprobs(PROMPT, {"ids": [line["token"] for line in lines], "logprobs": lines})
    assert "needs --json" in error_of(meshc("generate", folder, status=2, **options))


def test_a_decoder_without_pages_takes_one_prompt_after_another(generate, tmp_path):
    model = save_model(decoder(trim=12), tmp_path)
    prompts = [[7], [3, 4, 5], [7]]
    result = generate([{"ids": ids} for ids in prompts], model, max_tokens=6)
    assert ids_of(result) == [greedy_tokens(model, ids, 6) for ids in prompts]
    result = generate([{"ids": [7]}], model, max_tokens=1, draft="lookup", status=1)
    assert "--draft needs a paged cache" in error_of(result)


def test_a_nan_fails_only_its_sequence(generate, tmp_path):
    model = random_model()
    model.weights["model.embed_tokens.weight"][9] = np.nan
    lines = [{"ids": [9] * 40}, {"ids": PROMPT}, {"ids": [9] * 40}, {"ids": PROMPT}]
    options = {"max_tokens": 4, "cache_tokens": 96, "status": 3}
    result = generate(lines, model.save_folder(tmp_path / "model"), **options)
    answers = answers_of(result)
    assert "prompts.jsonl:1: after 40 tokens, the logits have a NaN" in answers[0]["error"]
    assert [answer["ids"] for answer in answers] == [[], MODEL.greedy(PROMPT, 4)] * 2
    assert "2 of 4 prompts failed" in error_of(result)


# The token after position p is p % 3, and a position above 39 fails its step.
SHORT_TABLE = f"""
func @main(%input_ids: i64[batch,seq]) {{
  %table = Constant() {{value = f32[40,1,3] {np.eye(3)[np.arange(40) % 3].ravel().tolist()}}}
  %at = positions(%input_ids)
  %x = Gather(%table, %at)
  %y = causal_attention(%x, %x, %x) {{window = 1}}
  %shape = Constant() {{value = i64[3] [0, 0, 3]}}
  %logits = Reshape(%y, %shape)
  return %logits
}}
"""


@pytest.mark.parametrize("options", [{}, {"n": 2, "split": "tensor"}])
def test_prompts_go_on_after_a_step_has_failed(generate, tmp_path, options):
    lines = [{"ids": [0] * length} for length in (39, 33, 50, 33)]
    model = save_model(SHORT_TABLE, tmp_path)
    result = generate(lines, model, max_tokens=3, cache_tokens=64, json=True, status=3, **options)
    answers = answers_of(result)
    assert [answer["ids"] for answer in answers] == [[2, 0], [2, 0, 1], [], [2, 0, 1]]
    assert ["Gather" in answer.get("error", "") for answer in answers] == [True, False, True, False]
    assert answers[1]["cached_tokens"] == answers[3]["cached_tokens"] == 0


# ---- The file


def test_a_file_as_windows_saves_it(generate):
    text = '\ufeff{"ids": [5], "top_p": null}\r\n\r\n \t\r\n{"max_tokens": 1.0, "ids": [6]}\r\n'
    assert answers_of(generate(text, max_tokens=2)) == [
        {"index": 0, "ids": MODEL.greedy([5], 2)},
        {"index": 1, "ids": MODEL.greedy([6], 1)},
    ]


@pytest.mark.parametrize(
    ("line", "options", "status", "message"),
    [
        ('{"ids": [1]', {}, 1, "prompts.jsonl:2:11: "),
        ("[1, 2]", {}, 1, ":2: expected a line such as"),
        ('{"ids": []}', {}, 1, ":2: the prompt has no token"),
        ('{"ids": [1, 2.5]}', {}, 1, 'element 1 of "ids"'),
        ('{"ids": [211]}', {}, 1, "id 211, but the model's tokens are 0 to 210"),
        ('{"ids": [1], "logit_bias": {"211": 1}}', {}, 1, "logit_bias has the id 211"),
        ('{"ids": [1], "logit_bias": {"x": 1}}', {}, 1, "must map ids to numbers"),
        ('{"ids": [1], "max_token": 1}', {}, 1, 'unknown key "max_token"'),
        ('{"ids": [1], "ids": [2]}', {}, 1, "duplicate"),
        ('{"ids": [1], "top_k": 1.5}', {}, 1, '"top_k" must be a whole number'),
        ('{"ids": [1], "seed": "1"}', {}, 1, '"seed" must be'),
        ('{"ids": [1]}', {"max_tokens": None}, 1, ':2: has no "max_tokens"'),
        ('{"ids": [1], "max_tokens": 512}', {}, 1, "context length of 512"),
        ('{"ids": [1], "max_tokens": 64}', {"cache_tokens": 64}, 1, "holds 64; ask for fewer"),
        ("", {"max_tokens": 0}, 2, "--max-tokens 0: expected"),
        ("", {"top_k": 1025}, 2, "--top-k 1025: expected"),
        ("", {"prompt_ids": "x"}, 2, "cannot go with --prompts"),
        ("", {"draft": "missing.gguf"}, 1, "missing.gguf"),
    ],
)
def test_refusals(generate, line, options, status, message):
    text = '{"ids": [1], "max_tokens": 1}\n' + line
    result = generate(text, status=status, **{"max_tokens": 2, **options})
    assert message in error_of(result)
    assert not result.stdout


def test_a_draft_with_other_tokens_is_refused(generate, tmp_path):
    draft = random_model(vocab_size=100).save_folder(tmp_path / "draft")
    result = generate([{"ids": [1]}], max_tokens=2, draft=draft, status=1)
    assert "has 100 tokens, but the model has 211" in error_of(result)
