"""What `meshc serve` answers: the Open Inference Protocol, its limits and its token."""

import contextlib
import gzip
import json
import re
import resource
import socket
import zlib
from urllib.parse import quote

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from harness import Graph, assert_close, error_of, meshc, reference, wait_until
from models import normal
from services import (
    FROM_PAGES,
    LOOKUP,
    OWN_HOSTS,
    TABLE,
    arrays_of,
    infer,
    reply_on,
    serving,
    status_of,
    tensor,
    triton_inputs,
)

INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
DTYPES = [*INTEGERS, *FLOATS, np.dtype(bool)]
SMALL_LIMIT = 16 << 20
OUTER_SUM = "func @main(%column: i8[m,1], %row: i8[n]) {\n %y = Add(%column, %row)\n return %y\n}"
RESHAPE = "func @main(%x: f32[6], %to: i64[2]) {\n %y = Reshape(%x, %to)\n return %y\n}"


@pytest.fixture(scope="module")
def lookup():
    with serving(LOOKUP, n=2, split="data", max_body="16M") as service:
        yield service


@pytest.fixture(scope="module")
def echo():
    """Transposes a matrix of each type, all of which may be left out."""
    g = Graph()
    for dtype in DTYPES:
        x = g.input(np.zeros((1, 1), dtype), dtype.name, [None, None])
        g.weight(np.zeros((1, 1), dtype), x)
        g.output(g.Transpose(x, results=[f"{x}.T"]))
    with serving(g.model(), name="program") as service:
        yield service


def test_tritonclient_works_unchanged(rng):
    g = Graph()
    x = g.input(normal(rng, 2, 6), "x", ["batch", 6])
    hidden = g.Relu(g.MatMul(x, normal(rng, 6, 10)), results=["hidden"])
    g.output(g.MatMul(hidden, normal(rng, 10, 4), results=["y"]), hidden)
    with serving(g.model(), n=2, split="tensor") as service, service.triton() as client:
        assert service.greeting.startswith(
            'Serving "model" on 2 ranks, split tensor=2 at http://127'
        )
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and client.is_model_ready("model", "1")
        assert not client.is_model_ready("model", "2") and not client.is_model_ready("model2")
        assert client.get_server_metadata()["extensions"] == [
            "binary_tensor_data",
            "model_configuration",
            "statistics",
        ]
        metadata = client.get_model_metadata("model")
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 6]}]
        assert [(o["name"], o["datatype"]) for o in metadata["outputs"]] == [
            ("y", "FP32"),
            ("hidden", "FP32"),
        ]
        for rows, packing in (1, None), (7, "gzip"), (0, None), (3, "deflate"):
            feeds = {"x": normal(rng, rows, 6)}
            both = {f"{side}_compression_algorithm": packing for side in ("request", "response")}
            assert_close(infer(client, "model", feeds, **both), reference(g.model(), feeds))

        wanted = [triton.InferRequestedOutput("hidden", False), triton.InferRequestedOutput("y")]
        result = client.infer(
            "model", triton_inputs(g.feeds, False), "1", wanted, 'a"\\\n\U0001f600'
        )
        assert_close(arrays_of(result), reference(g.model(), g.feeds))
        assert result.get_response()["id"] == 'a"\\\n\U0001f600'
        assert "data" in result.get_output("hidden") and "data" not in result.get_output("y")
        assert list(infer(client, "model", g.feeds, outputs=wanted[1:])) == ["y"]
        with pytest.raises(
            InferenceServerException, match=r"must be f32\[batch,6\], but is f32\[2,5"
        ):
            infer(client, "model", {"x": normal(rng, 2, 5)})

        config = client.get_model_config("model", "1")
        assert (config["name"], config["max_batch_size"]) == ("model", 0)
        assert [(i["name"], i["data_type"], i["dims"], i["optional"]) for i in config["input"]] == [
            ("x", "TYPE_FP32", [-1, 6], False)
        ]
        assert [o["name"] for o in config["output"]] == ["y", "hidden"]
        assert client.get_model_repository_index() == [
            {"name": "model", "version": "1", "state": "READY"}
        ]
        assert client.get_inference_statistics() == client.get_inference_statistics("model")
        (statistics,) = client.get_inference_statistics("model", "1")["model_stats"]
        times = statistics["inference_stats"]
        assert (statistics["inference_count"], times["fail"]["count"]) == (6, 1)
        assert 0 < times["compute_infer"]["ns"] < times["success"]["ns"]


def extremes_and_noise(rng, dtype):
    if dtype.kind == "b":
        return rng.random((3, 40)) < 0.5
    noise = rng.integers(0, 256, 120 * dtype.itemsize, np.uint8).view(dtype)
    if dtype in INTEGERS:
        noise[:3] = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0], dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        noise[:7] = [np.nan, np.inf, -np.inf, -0.0, limits.max, limits.smallest_subnormal, 3]
    return noise.reshape(3, 40)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_value_of_every_type_comes_back_exactly(echo, rng, dtype):
    x = extremes_and_noise(rng, dtype)
    name, output = dtype.name, f"{dtype.name}.T"
    with echo.triton() as client:
        assert infer(client, "program", {name: x})[output].tobytes() == x.T.tobytes()
    values = x.astype(np.float64) if dtype in FLOATS else x
    for data in values.tolist(), values.ravel().tolist():
        entry = {
            "data": data,
            "shape": x.shape,
            "datatype": np_to_triton_dtype(dtype),
            "name": name,
        }
        (got,) = echo.post({"outputs": [{"name": output}], "inputs": [entry]}).json["outputs"]
        numbers = [float(word) if isinstance(word, str) else word for word in got["data"]]
        y = np.array(numbers, triton_to_np_dtype(got["datatype"])).reshape(got["shape"]).T
        known = ~np.isnan(values)
        assert (np.isnan(y) == ~known).all() and y[known].tobytes() == x[known].tobytes()


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("int8", "128"),
        ("int8", "-129"),
        ("uint8", "-1"),
        ("int32", "1.5"),
        ("int32", "NaN"),
        ("int32", "true"),
        ("int64", "9223372036854775808"),
        ("int64", "9007199254740993.0"),
        ("uint64", "18446744073709551616"),
        ("bool", "2"),
        ("float16", "70000"),
        ("float32", "1e39"),
        ("float32", "null"),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_refused(echo, name, word):
    body = json.dumps({"inputs": [tensor(name, np.zeros((1, 1), name), data=["?"])]})
    assert f"element 0 is {word}, which" in echo.post(body.replace('"?"', word)).error(400)


def test_values_that_json_lacks_are_strings(echo):
    words = ["NaN", "Infinity", "-Infinity", 1.0]

    def post(name, data):
        entry = tensor(name, np.zeros((1, len(data)), name), data=data)
        return echo.post({"inputs": [entry], "outputs": [{"name": f"{name}.T"}]})

    for dtype in FLOATS:
        assert post(dtype.name, words).data == words
    for word in "nan", "inf", "1.5", "":
        assert 'or one of "NaN"' in post("float32", [word]).error(400)
    assert "expected a number" in post("int32", ["NaN"]).error(400)


def test_nested_data_must_have_the_shape(echo):
    entry = tensor("int8", np.zeros((2, 2), np.int8), data=[[1, 2, 3], [4]])
    assert "3 items along axis 1" in echo.post({"inputs": [entry]}).error(400)


def test_binary_truth_values_become_one(echo):
    with echo.triton() as client:
        y = infer(client, "program", {"bool": np.uint8([[0, 7]]).view(bool)})["bool.T"]
    assert y.tobytes() == b"\0\1"


def at(**changes):
    return {"inputs": [{**tensor("at", np.int64([0, 1])), **changes}]}


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("", 400, "byte 0 of the JSON, where it ends: expected an object"),
        (json.dumps(at())[:-1], 400, "expected a comma or }"),
        (json.dumps(at()) + "x", 400, "expected the end"),
        ('{"inputs":[{"data":' + "[" * 100000, 400, "at most 64 levels"),
        ({"id": "x" * 5000}, 400, "at most 4096 bytes"),
        ({"id": "\0"}, 400, "other than NUL"),
        ({}, 400, 'the input "at" (i64[n]) is missing'),
        ({"inputs": at()["inputs"] * 2}, 400, "given twice"),
        (at(name="att"), 400, 'no input "att"; did you mean "at"?'),
        (at(datatype="FP32"), 400, "must be i64[n], but is f32[2]"),
        (at(datatype="BYTES"), 400, '"BYTES" is not one of'),
        (at(shape=[3]), 400, "has 2 elements, but its shape has 3"),
        (at(shape=[1]), 400, "has 2 elements, but its shape has 1"),
        (at(shape=[-2]), 400, "a whole number from 0"),
        (
            at(shape=[2.0]),
            400,
            'in "shape": expected a whole number from 0 to 2^63 - 1, written as 4',
        ),
        (json.dumps(at()).replace("1]", "1,]"), 400, 'in "data": JSON allows no trailing comma'),
        (json.dumps(at())[:-1] + ", }", 400, 'remove the one after "inputs"'),
        (json.dumps(at()).replace('"shape"', '"shape": [1], "shape"'), 400, "each key only once"),
        ({**at(), "output": []}, 400, 'key "output" of a request is not supported; did you mean'),
        ({**at(), "model_name": "other"}, 400, 'model_name is "other", but this is "program"'),
        ({**at(), "model_version": "2"}, 400, "there is only 1"),
        ({**at(), "parameters": {"sequence_id": 7}}, 400, '"sequence_id" is not supported'),
        ({**at(), "parameters": {"sequence_id": "0"}}, 400, '"sequence_id" is not supported'),
        ({**at(), "parameters": {"sequence_end": True}}, 400, '"sequence_end" is not supported'),
        ({**at(), "parameters": {"priority": 1}}, 400, '"priority" is not supported'),
        ({**at(), "parameters": {"timeout": 1000}}, 400, '"timeout" is not supported'),
        ({**at(), "parameters": {"top_k": 0}}, 400, 'parameter "top_k" of a request'),
        (at(dtype="INT64"), 400, 'key "dtype" of an input'),
        (at(parameters={"binary_data": True}), 400, 'parameter "binary_data" of an input'),
        (at(parameters={"content_type": "pd"}), 400, 'content_type "pd"'),
        ({**at(), "outputs": [{"name": "y", "datatype": "FP16"}]}, 400, '"datatype" of an output'),
        (at(shape=[1] * 13), 400, "at most 12 axes"),
        (at(shape=None), 400, 'no "shape"'),
        (at(shape=[2**62, 2**62]), 413, "limit of 16"),
        (at(shape=[0, 2**40], data=[]), 413, "limit of 16"),
        (at(data=["0", "1"]), 400, "expected a number"),
        (at(data=None, parameters={"binary_data_size": 16}), 400, "only 0 are left"),
        (at(data=None, parameters={"binary_data_size": 8}), 400, "i64[2] takes 16"),
        (at(parameters={"shared_memory_region": "r"}), 400, "not supported"),
        ({**at(), "outputs": [{"name": "z"}]}, 400, 'no output "z"'),
        (at(data=[0, 3]), 400, "on rank 1: index 3 is out of range"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_and_the_next_one_works(lookup, body, code, words):
    assert words in lookup.post(body).error(code)
    assert lookup.look_up(2, 1).data == [30, 20.5]


def test_damaged_requests_are_answered_as_their_json_deserves(lookup, rng):
    good = json.dumps({**at(), "id": "é", "parameters": {"priority": 0, "b": None}}).encode()
    for _ in range(300):
        body = bytearray(good)
        body[rng.integers(len(body))] = rng.choice(list(b'{}[],:"\\ 019.e-x\0'))
        reply = lookup.post(bytes(body))
        if reply.code == 200:
            assert reply.data == TABLE[json.loads(body)["inputs"][0]["data"]].tolist()
        else:
            assert reply.error(400)


def test_the_binary_part_must_be_just_what_the_json_says(lookup):
    head = json.dumps(at(data=None, parameters={"binary_data_size": 16})).encode()
    body = head + np.int64([2, 0]).tobytes()

    def post(body, length):
        return lookup.post(body, {"Inference-Header-Content-Length": length})

    assert post(body, len(head)).data == [30, 10]
    assert "last 1 bytes belong to no input" in post(body + b"!", len(head)).error(400)
    for length in len(body) + 1, -1, "many":
        assert "Inference-Header-Content-Length" in post(body, length).error(400)


def test_what_asks_for_nothing_is_taken(lookup):
    idle = {"sequence_id": "", "sequence_start": False, "priority": 0, "content_type": "np"}
    body = {**at(), "model_name": "program", "model_version": "1", "parameters": idle}
    assert lookup.post(body).data == [10, 20.5]
    reply = lookup.call("POST", "/v2/models/program/infer?priority=1", body)
    assert 'leave out "priority"' in reply.error(400)


@pytest.mark.parametrize(
    ("inputs", "n_bytes", "answer"),
    [
        ("%x: f32[2,3]", 24, [2, 3]),
        ("%x: f32[n,3]", 48, [4, 3]),
        ("%x: f32[batch,2,n]", 24, [1, 2, 3]),
        ("%x: f32[n,3]", 16, "it has 16 bytes, and f32[n,3] takes a multiple of 12"),
        ("%x: f32[2,m,n]", 24, "cannot decide the shape of f32[2,m,n]"),
        ("%x: f32[1], %z: f32[1]", 8, "the model needs 2"),
    ],
)
def test_a_raw_binary_request(inputs, n_bytes, answer):
    x = np.arange(n_bytes // 4, dtype=np.float32)
    with serving(f"func @main({inputs}) {{\n %y = Neg(%x)\n return %y\n}}") as service:
        reply = service.post(x.tobytes(), {"Inference-Header-Content-Length": 0})
    if isinstance(answer, str):
        assert answer in reply.error(400)
    else:
        length = int(reply.headers["Inference-Header-Content-Length"])
        assert json.loads(reply.body[:length])["outputs"][0]["shape"] == answer
        assert reply.body[length:] == (-x).tobytes()


def test_a_web_page_reaches_no_route(lookup):
    for headers in FROM_PAGES:
        for path in "/v2/health/live", "/v2", "/v2/models/program", "/metrics", "/nothing":
            assert "web page" in lookup.get(path, headers).error(403)
        assert lookup.post(at(), headers).error(403)
        assert lookup.call("POST", "/v1/lower", LOOKUP, headers).error(403)
    for host in OWN_HOSTS:
        assert lookup.post(at(), {"Host": host, "Origin": f"http://{host}"}).data == [10, 20.5]


def test_paths_and_methods(lookup):
    assert 'the model "program"' in lookup.get("/v2/models/other").error(404)
    assert '/<b>"' in lookup.get("/%3Cb%3E%22").error(404)
    wrong = lookup.get("/v2/models/program/infer")
    assert wrong.error(405) and wrong.headers["Allow"] == "POST"
    assert lookup.call("HEAD", "/v2/health/ready").code == 200
    assert lookup.call("POST", "/v2/models/program/versions/1/infer", at()).data == [10, 20.5]


def test_a_body_above_the_limit_is_refused_however_it_comes(lookup):
    good = json.dumps(at()).encode()
    assert lookup.post(good.ljust(SMALL_LIMIT)).data == [10, 20.5]
    large = good.ljust(SMALL_LIMIT + 1)
    assert "--max-body" in lookup.post(large).error(413)
    assert lookup.post(iter([large[:100], large[100:]])).error(413)
    assert "decompressed" in lookup.post(gzip.compress(large), {"Content-Encoding": "gzip"}).error(
        413
    )
    with lookup.connect() as connection:
        connection.sendall(b"POST /v1/lower HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n")
        assert reply_on(connection).error(413)
    assert lookup.post(zlib.compress(good)[:-1], {"Content-Encoding": "deflate"}).error(400)
    assert '"br" is not supported' in lookup.post(good, {"Content-Encoding": "br"}).error(415)


def test_bodies_under_way_share_a_limit(lookup):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(lookup.begin(SMALL_LIMIT)).sendall(bytes(SMALL_LIMIT * 7 // 8))
        wait_until(lambda: lookup.look_up(0).code == 429)
        assert lookup.get("/v2/health/ready").code == 200
    wait_until(lambda: lookup.look_up(0).code == 200)


def test_idle_connections_make_room_for_new_ones(lookup):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(lookup.connect()) for _ in range(520)]
        assert lookup.look_up(1).data == [20.5]
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        assert reply_on(idle[-1]).json["name"] == "meshc"


def test_a_silent_connection_is_closed():
    with serving(None, idle_timeout=1) as service, service.connect() as connection:
        connection.sendall(b"GET /v2 HTT")
        assert connection.recv(1) == b""


def test_a_body_that_trickles_is_cut_off():
    with serving(None, request_timeout=1) as service:
        with service.begin(10**6, "/v1/lower") as connection, pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b" "))
        assert service.get("/v2").code == 200


def test_headers_have_a_limit(lookup):
    assert lookup.get("/v2", {"Padding": "x" * 30000}).code == 200
    assert lookup.get("/v2", {"Padding": "x" * (64 << 10)}).code == 431


def add_square(service, n):
    """Asks OUTER_SUM for n by n twos."""
    ones = np.ones(n, np.int8)
    return service.post({"inputs": [tensor("row", ones), tensor("column", ones[:, None])]})


@pytest.mark.parametrize(("n", "advice"), [(1, "or a higher limit"), (2, "chosen for others")])
def test_a_shape_that_needs_too_much_memory_is_refused(n, advice):
    with serving(OUTER_SUM, n=n, memory_limit="64M") as service:
        refusal = add_square(service, 9000).error(400)
        assert "above the memory limit of 64" in refusal and advice in refusal
        assert "limit of 33554432 for JSON" in add_square(service, 5793).error(413)
        assert add_square(service, 2).data == [2] * 4


def test_memory_that_runs_out_below_the_limit_is_the_services_fault():
    with serving(OUTER_SUM, n=2, split="data", memory_limit="8G") as service:
        rank = service.ranks()[-1]
        mapped = int(status_of(rank)[20])
        resource.prlimit(rank, resource.RLIMIT_AS, (mapped + (200 << 20), resource.RLIM_INFINITY))
        assert "rank 1 cannot allocate" in add_square(service, 30000).error(500)
        assert add_square(service, 2).data == [2] * 4
        assert service.metric("meshc_restarts_total") == 0


def test_positions_beyond_their_table_are_the_requests_fault(rng):
    """They depend on the shape alone, so they are looked up while it is loaded."""
    g, table = Graph(), normal(rng, 200, 512)
    x = g.input(np.zeros((1, 1), np.float32), "x", ["length", 1])
    positions = g.Range(np.int64(0), g.Gather(g.Shape(x), np.int64(0)), np.int64(1))
    g.output(g.Add(x, g.Gather(table, positions)))
    with serving(g.model(), n=2, split="data", name="program") as service:

        def ask(length):
            return service.post({"inputs": [tensor("x", np.zeros((length, 1), np.float32))]})

        message = ask(201).error(400)
        assert "index 200 is out of range" in message
        assert "axis 0 (length) is 201, but the model takes at most 200" in message
        np.testing.assert_array_equal(np.float32(ask(200).data), table.ravel())


def test_a_model_whose_shapes_come_from_values_loads_with_its_first_request():
    with serving(RESHAPE, n=2) as service, service.triton() as client:
        x = np.arange(6, dtype=np.float32)
        for shape in (2, 3), (6, 1), (2, 3):
            got = infer(client, "program", {"x": x, "to": np.int64(shape)})
            assert_close(got, {"y": x.reshape(shape)})
        assert "the first request will load the model" in service.end().stderr


def test_sample_inputs_load_such_a_model_at_the_start(tmp_path):
    np.save(tmp_path / "to.npy", np.int64([3, 2]))
    with serving(RESHAPE, input=f"to={tmp_path}/to.npy") as service:
        outputs = service.get("/v2/models/program").json["outputs"]
        assert outputs == [{"name": "y", "datatype": "FP32", "shape": [-1, -1]}]
        assert service.end().stderr == ""


def test_a_given_dimension_is_fixed():
    with serving(LOOKUP, dim="n=2") as service:
        metadata = service.get("/v2/models/program").json
        assert metadata["inputs"][0]["shape"] == metadata["outputs"][0]["shape"] == [2]
        assert "must be i64[2]" in service.look_up(0).error(400)


def test_names_stay_text_and_metrics_count():
    name, odd = 'a/b "é"\\\n}', 'in"\\\n<'
    g = Graph()
    g.output(g.Neg(g.input(np.float32(2), odd), results=[odd + "put"]))
    with serving(g.model(), name=name) as service, service.triton() as client:
        assert client.get_model_metadata(name)["name"] == name
        for _ in range(2):
            assert infer(client, name, g.feeds) == {odd + "put": -2}
        assert service.call("POST", f"/v2/models/{quote(name)}/infer", "{").code == 400
        wait_until(lambda: service.metric('meshc_requests_total{route="infer",code="400"}') == 1)
        wait_until(lambda: service.metric('meshc_requests_total{route="infer",code="200"}') == 2)
        text = service.get("/metrics").body.decode()
    label = r'\w+="([^"\\\n]|\\["\\n])*"'
    for line in text.splitlines():
        assert re.fullmatch(rf"# (HELP|TYPE) \w+ .+|\w+\{{{label}(,{label})*\}} [\d.]+", line)
    assert 'meshc_inference_seconds_bucket{model="a/b \\"é\\"\\\\\\n}",le="+Inf"} 2\n' in text


def test_another_address_needs_the_token(tmp_path):
    assert "--token-file" in error_of(meshc("serve", host="127.0.0.2", port=0, status=2))
    token = tmp_path / "token"
    token.write_text("\n")
    assert "must hold a token" in error_of(meshc("serve", token_file=token, port=0, status=1))
    token.write_text("open-sesame\n")
    with serving(LOOKUP, host="127.0.0.2", token_file=token) as service:
        assert service.address[0] == "127.0.0.2"
        for path in "/metrics", "/v2", "/v2/models/program", "/v1/lower", "/nothing":
            assert service.get(path).error(401)
        for wrong in "", "Bearer ", "Bearer open", "Bearer open-sesameopen-sesame", "open-sesame":
            reply = service.post(at(), {"Authorization": wrong})
            assert reply.error(401) and reply.headers["WWW-Authenticate"] == "Bearer"
        assert service.post(bytes(8 << 20)).error(401)
        for headers in FROM_PAGES:
            assert service.post(at(), headers).code in (401, 403)
            assert service.post(at(), {**headers, "Authorization": "Bearer open-sesame"}).data
        assert service.get("/v2/health/live", {"Host": "pod.example.org"}).code == 200
        assert service.get("/v2/health/live", {"Origin": "https://example.org"}).error(403)
        with service.triton() as client:
            assert client.is_server_ready()
            right = {"Authorization": "Bearer open-sesame"}
            assert infer(client, "program", {"at": np.int64([1])}, headers=right) == {"y": 20.5}


def test_what_cannot_be_served_is_refused_at_the_start(tmp_path):
    path = tmp_path / "bad.meshir"
    path.write_text(LOOKUP.replace("Gather", "Gathr"))
    assert "Gathr" in error_of(meshc("serve", path, n=2, port=0, status=1))
    path.write_text(LOOKUP.replace("Gather(%table, %at)", "Reshape(%table, %table)"))
    assert "Reshape" in error_of(meshc("serve", path, port=0, status=1))
    path.write_text(LOOKUP)
    assert "memory limit" in error_of(meshc("serve", path, memory_limit=8, port=0, status=1))
    assert "no such dimension" in error_of(meshc("serve", path, dim="m=3", port=0, status=1))
    assert "-n needs a MODEL" in error_of(meshc("serve", n=2, status=2))
    assert "0 to 65535" in error_of(meshc("serve", port=65536, status=2))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = meshc("serve", path, port=taken.getsockname()[1], status=1)
    assert "already in use; choose another with --port" in error_of(result)
