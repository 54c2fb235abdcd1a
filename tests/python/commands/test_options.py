"""No option, variable or rule is dropped in silence."""

import json
import re

import pytest

from decoders import decoder
from harness import ROOT, Graph, meshc, on_model, refusal, save_model
from models import mlp, normal

NEG = "func @main(%x: f32[batch,4]) { %y = Neg(%x)\n return %y }"
ON_MESH = """mesh @a [x=2] devices [0, 1]
func @main(%x: f32[4,4] <@a: x, _>) { %y = cluster @a { %n = Neg(%x)\n yield %n }\n return %y }"""


def rule_table():
    """The rows of cli/option_rules.def, with the lists of options that they name written out."""
    text = (ROOT / "cli/option_rules.def").read_text().partition("*/")[2]
    for name, words in re.findall(r'#define (\w+) (".*")\n', (ROOT / "cli/options.h").read_text()):
        text = text.replace(name, words)
    for row in text.split("RULE(")[1:]:
        row = re.sub(r'"\s+"', "", row).replace('\\"', "'")
        outcome, commands, options, condition, fact, reason = (
            field.strip('"') for field in re.findall(r'"[^"]*"|\w+', row)
        )
        for command in commands.split():
            if command != "worker":  # It has no help, and users do not start it.
                yield outcome, command, options.split(), condition == "WITH", fact, reason[:20]


VALUES = {"--split": "data", "--fork": "off", "--input": "x=f", "--dim": "b=1", "--top-p": "0.5"}
VALUES |= {"--quantize": "q4_0", "--activations": "f32", "--tile": "x=1"}


@pytest.mark.parametrize(
    ("outcome", "command", "options", "holds", "fact", "reason"), [*rule_table()]
)
def test_each_rule_acts_only_under_its_condition(outcome, command, options, holds, fact, reason):
    """Rules are checked before any file is opened, so the model need not exist."""
    usage = meshc(command, "--help").stdout

    def given(option):
        described = re.search(rf"^  {option} (\S*)", usage, re.MULTILINE)
        assert described, f"{command} does not take {option}"
        return f"{option}={VALUES.get(option, '1')}" if described[1] else option

    def start(words, has_fact):
        if fact == "sampling":
            words = [*words, f"--temperature={int(has_fact)}"]
        elif fact == "openai" and has_fact:
            words = [*words, "--api=openai"]
        elif fact.startswith("-") and has_fact:
            words = [*words, given(fact)]
        model = ["absent.onnx"] if has_fact or fact != "MODEL" else []
        model += ["absent.txt"] * (command == "embed")
        model *= command != "probe"
        if fact != "job":
            return meshc(command, *model, *words, status=None)
        job = {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"}  # As mpirun sets them.
        return meshc(command, *model, *words, status=None, env=job if has_fact else {})

    for group in [[o] for o in options] if outcome == "REFUSED" else [options]:
        result = start(map(given, group), holds)
        level = "error" if outcome == "REFUSED" else "note"
        for option in group:
            assert result.stderr.count(f"meshc: {level}: {option} {reason}") == 1, result.stderr
        assert outcome == "NOTED" or result.returncode == 2
    if fact != "job":  # Without it, these would start a job; see the next test.
        assert reason not in start(map(given, options), not holds).stderr


def test_a_job_speaks_once(tmp_path):
    (tmp_path / "ids").write_text("1 2 3")
    model = save_model(decoder(), tmp_path)
    options = {"prompt_ids": tmp_path / "ids", "max_tokens": 1, "seed": 4}
    for job in {"n": 2, "ranks_per_host": 2}, {"mpirun": 2}:
        assert meshc("generate", model, **options, **job).stderr.count("--seed has no effect") == 1
    result = meshc("generate", model, **options, mpirun=2, ranks_per_host=2, status=2)
    assert result.stderr.count("--ranks-per-host cannot act") == 1


def test_an_option_takes_one_value():
    message = refusal(NEG, {}, "-n2", "--threads", 1, "-n", 3, command="explain", status=2)
    assert "-n is given twice, as 2 and as 3" in message
    on_model("explain", NEG, {}, "-n2", "-n=2", "--json", "--json", output=["y", "y*"])


@pytest.mark.parametrize(
    ("name", "value", "status", "words"),
    [
        ("MESHC_ISA", "sse", 2, "MESHC_ISA=sse: expected one of: portable"),
        ("MESHC_SYNC_SENDS", "yes", 2, "MESHC_SYNC_SENDS=yes: expected one of: 0 1"),
        ("MESHC_SYNC_SEND", "1", 0, 'did you mean "MESHC_SYNC_SENDS"'),
    ],
)
def test_variables(name, value, status, words):
    assert words in on_model("opt", NEG, env={name: value}, status=status).stderr


def test_an_instruction_set_that_the_processor_lacks():
    notices = [on_model("opt", NEG, env={"MESHC_ISA": isa}).stderr for isa in ("neon", "avx2")]
    assert any("this processor lacks that" in text for text in notices)
    assert on_model("opt", NEG, env={"MESHC_ISA": "portable"}).stderr == ""


@pytest.mark.parametrize("command", ["explain", "run"])
def test_a_split_beside_given_meshes(command):
    for split, count in ("tensor", 0), ("tensor=2", 1), ("pipeline", 1):
        result = on_model(command, ON_MESH, random_inputs=True, split=split)
        assert result.stderr.count("the meshes are given") == count


def test_more_microbatches_than_rows():
    for count, notices in (3, 0), (4, 1):
        result = on_model("explain", NEG, dim="batch=3", microbatches=count)
        assert result.stderr.count("a batch with fewer rows") == notices


def test_what_a_mesh_file_says_in_vain(rng, tmp_path):
    mesh = tmp_path / "mesh.textproto"
    mesh.write_text("""mesh { name: "a" mesh_dimensions { name: "x" size: 2 }
                              global_device_ids: [0, 1] use_xla_spmd: true }
                       place { nodes: "*" mesh: "a" }
                       place { nodes: "layer0.*" mesh: "a" }
                       shard { tensor: "*.up.weight" sharding_specs: ["unsharded", "x"] }
                       shard { tensor: "layer0.up.weight" sharding_specs: ["x", "unsharded"] }
                       host { ranks: [0] }""")
    g = mlp(rng, layers=1)
    notices = on_model("run", g.model(), g.feeds, mesh=mesh).stderr.splitlines()
    expected = ["use_xla_spmd", "ranks from 1 on", 'for "layer0.*"', 'for "layer0.up.weight"']
    assert len(notices) == len(expected), notices
    assert all(words in line for words, line in zip(expected, notices, strict=True)), notices


@pytest.mark.parametrize(("stored", "other"), [("auto", "off"), ("off", "auto")])
def test_fork_wins_over_a_plan(rng, tmp_path, stored, other):
    g = Graph()
    branches = [g.input(normal(rng, 16, 32))] * 2
    for _ in range(30):
        branches = [g.MatMul(x, normal(rng, 32, 32)) for x in branches]
    g.output(g.Add(*branches))
    on_model("compile", g.model(), threads=2, fork=stored, o=tmp_path / "m.plan")
    for fork in other, None:
        text = meshc("opt", tmp_path / "m.plan", "--pass=fork", threads=2, fork=fork).stdout
        assert bool(re.search(r" fork \d", text)) == ((fork or stored) == "auto")


def test_tuning_that_does_not_apply(rng, tmp_path):
    g = Graph()
    g.output(g.MatMul(g.input(normal(rng, 16, 32)), normal(rng, 32, 24)))
    config = {"expert": "Blocked", "options": [{"tile_sizes": [0, 8, 8]}], "n": 24, "k": 32}

    def run_with(status=0, **change):
        (tmp_path / "c.json").write_text(json.dumps(config | {"m": 16} | change))
        return on_model("run", g.model(), g.feeds, tuning=tmp_path, status=status).stderr

    assert run_with() == ""
    assert "none of its sizes is a product of this run" in run_with(m=17)
    assert 'these keys have no effect: "unroll"' in run_with(unroll=4)
    assert 'is for "conv"' in run_with(status=1, identifier="conv")
