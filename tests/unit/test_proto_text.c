/* The text reader against protoc: both accept the same texts, and read the same message. */
#include "tests/unit/unit.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/files/data_file.h"
#include "formats/mesh_config.h"
#include "formats/protobuf/proto_text.h"
#include "lowering/options.h"
#include "proto/mesh.pb-c.h"

/* False if protoc refuses the text. */
static bool encode_with_protoc(Ctx *cx, const char *text, char **bytes, size_t *length) {
    char path[] = "/tmp/meshc-test-XXXXXX";
    close(mkstemp(path));
    const char *command = arena_printf(
        &cx->arena, "protoc -I../proto --encode=meshc.MeshConfig mesh.proto >%s 2>/dev/null", path);
    FILE *protoc = popen(command, "w"); // NOLINT(cert-env33-c)
    assert_non_null(protoc);
    fputs(text, protoc);
    bool accepted = pclose(protoc) == 0;
    assert_ok(cx, read_whole_file(&cx->arena, path, 1 << 20, bytes, length));
    unlink(path);
    return accepted;
}

/* Returns whether they accept it. */
static bool agree_on(Ctx *cx, const char *text) {
    char *expected = NULL;
    size_t length = 0;
    bool accepted = encode_with_protoc(cx, text, &expected, &length);
    ProtobufCMessage *message = NULL;
    TextPlace place;
    Status status = proto_text_read(&cx->arena, "test", text, strlen(text),
                                    &meshc__mesh_config__descriptor, &message, &place);
    if (accepted != (status == STATUS_OK))
        fail_msg("protoc %s:\n%s\n%s", accepted ? "accepts" : "refuses", text, cx->message);
    if (!accepted) return false;
    uint8_t *packed = NEW_ARRAY(&cx->arena, uint8_t, protobuf_c_message_get_packed_size(message));
    if (protobuf_c_message_pack(message, packed) != length || memcmp(packed, expected, length) != 0)
        fail_msg("protoc reads another message from:\n%s", text);
    return true;
}

static void test_valid_texts(void **state) {
    static const char *const texts[] = {
        "",
        "# only a comment",
        "mesh{name:'a'} mesh:{name:\"b\"};mesh<name:'c'>,mesh:<> # the end",
        "mesh: [{name: 'a'}, <name: 'b'>] mesh [{}] mesh: [] device_assignment: []",
        "device_assignment: [0, 017, 0x1F, 0XaB, - 3, -0] device_assignment: 5; "
        "device_assignment:6",
        "device_assignment: [9223372036854775807, -9223372036854775808]",
        "device_assignment # why\n : # not\n [ 1 # here\n , 2 ]",
        "mesh { name: 'a' \"b\"\n 'c\"' \"'#\" local_devices: ['x' 'y', 'z'] }",
        "mesh { name: '\\a\\b\\f\\n\\r\\t\\v\\\\\\?\\'\\\"\\101\\7\\x41\\x4g\\1011' }",
        "mesh { name: '\\u00e9\\U0001F600\\ud83d\\ude00 \xe6\x97\xa5\t' }",
        "mesh {use_xla_spmd: true} mesh {use_xla_spmd: False} mesh {use_xla_spmd: t} "
        "mesh {use_xla_spmd: 0} mesh {use_xla_spmd: 0x1}",
        "costs { gflops: 1e3 memory_gbps: .5 host_gbps: 5. host_latency_us: 1.5E-2f "
        "network_gbps: -Infinity network_latency_us: 99999999999999999999 }",
        "costs { gflops: 10F memory_gbps: 0 host_gbps: inf host_latency_us: - 0.1 network_gbps: "
        "nan }",
    };
    for (int i = 0; i < COUNT_OF(texts); i++) assert_true(agree_on(*state, texts[i]));
}

static void test_invalid_texts(void **state) {
    static const char *const texts[] = {
        "mesh {",
        "mesh { >",
        "}",
        "mesh",
        "mesh {};;",
        "meshes {}",
        "// comment",
        "1: 2",
        "mesh { name 'a' }",
        "mesh { name: a }",
        "mesh { name: 'a\n' }",
        "mesh { name: ['a'] }",
        "mesh { name: 'a' name: 'b' }",
        "mesh { name: '\\q' }",
        "mesh { name: '\\xg' }",
        "mesh { name: '\\u12' }",
        "mesh { name: '\\",
        "mesh { use_xla_spmd: 2 }",
        "mesh { use_xla_spmd: TRUE }",
        "device_assignment: [1,]",
        "device_assignment: [1 2]",
        "device_assignment [1]",
        "device_assignment: 1.0",
        "device_assignment: 08",
        "device_assignment: +1",
        "device_assignment: 1mesh {}",
        "device_assignment: 0x",
        "device_assignment: 9223372036854775808",
        "costs {} costs {}",
        "costs { gflops: 0x10 }",
        "costs { gflops: 010 }",
        "costs { gflops: 1e }",
        "costs { gflops: 1.2.3 }",
    };
    for (int i = 0; i < COUNT_OF(texts); i++) assert_false(agree_on(*state, texts[i]));
}

static void test_texts_with_one_edit(void **state) {
    static const char whole[] =
        "mesh{name:'a\\x41' mesh_dimensions<size:0x2>,global_device_ids:[0,-1]};"
        "#c\ncosts:{gflops:1.5e+2f}shard[{sharding_specs:\"x\" 'y'}]";
    static const char typed[] = " \n{}<>[]:;,'\"#-.019efx";
    uint64_t seed = 1;
    int n_accepted = 0;
    for (int round = 0; round < 150; round++) {
        char text[sizeof whole];
        memcpy(text, whole, sizeof whole);
        text[random_below(&seed, sizeof whole - 1)] = typed[random_below(&seed, sizeof typed - 1)];
        n_accepted += agree_on(*state, text);
    }
    assert_in_range(n_accepted, 5, 145);
}

static void test_binary_and_text_give_one_configuration(void **state) {
    Ctx *cx = *state;
    const char *text =
        "mesh { name: 'a' global_device_ids: 2 }\n"
        "mesh { name: 'b' mesh_dimensions { name: 'x' size: 2 } global_device_ids: [1, 0] }\n"
        "  place { nodes: '*.1.*' mesh: 'b' }\n"
        "shard { tensor: 'w' sharding_specs: ['unsharded', 'x'] }\n"
        "device_assignment: [3, 0, 1] costs { host_gbps: 2.5 }\n"
        "host { ranks: [0, 3] } host { ranks: [2, 1] }";
    char *binary = NULL;
    size_t length = 0;
    assert_true(encode_with_protoc(cx, text, &binary, &length));
    for (int is_text = 0; is_text < 2; is_text++) {
        MeshConfig *c = NULL;
        assert_ok(cx, mesh_config_parse(cx, "f", is_text ? text : binary,
                                        is_text ? strlen(text) : length, &c));
        assert_int_equal(c->meshes.n, 2);
        assert_memory_equal(c->meshes.at[1]->devices, ((int[]){1, 0}), 2 * sizeof(int));
        assert_memory_equal(c->assignment.at, ((int[]){3, 0, 1}), 3 * sizeof(int));
        assert_memory_equal(c->host_of_rank.at, ((int[]){0, 1, 1, 0}), 4 * sizeof(int));
        assert_int_equal(c->place.at[0].mesh, 1);
        assert_int_equal(c->place.at[0].loc.line, is_text ? 3 : 0);
        assert_null(c->shard.at[0].specs.at[0]);
        assert_string_equal(c->shard.at[0].specs.at[1], "x");
        assert_true(c->costs.host_gbps == 2.5 && c->costs.gflops == 0);
    }
}

static MeshConfig *parsed(Ctx *cx, const char *data, size_t length) {
    MeshConfig *c = NULL;
    assert_ok(cx, mesh_config_parse(cx, "f", data, length, &c));
    return c;
}

static const char unequal_hosts[] =
    "mesh { name: \"a\\042\\134\" mesh_dimensions { name: \"x\" size: 2 } "
    "global_device_ids: [1, 0] }\n"
    "device_assignment: [3, 0]\n"
    "place { nodes: \"*.1.*\" mesh: \"a\\042\\134\" }\n"
    "shard { tensor: \"w\" sharding_specs: \"unsharded\" sharding_specs: \"x\" }\n"
    "costs { gflops: 10 host_gbps: 0.30000000000000004 }\n"
    "host { ranks: [1] threads: 3 memory_limit: \"1536M\" costs { gflops: 40 } }\n"
    "host { ranks: [0, 2, 3] memory_limit: \"1001\"\n"
    "  numa { ranks: [2] threads: 5 }\n"
    "  numa { ranks: [0, 3] }\n"
    "}\n";

static void test_a_configuration_is_written_as_it_was_read(void **state) {
    Ctx *cx = *state;
    char *binary = NULL;
    size_t length = 0;
    assert_true(encode_with_protoc(cx, unequal_hosts, &binary, &length));
    assert_string_equal(mesh_config_text(&cx->arena, parsed(cx, binary, length)), unequal_hosts);
    const MeshConfig *c = parsed(cx, unequal_hosts, strlen(unequal_hosts));
    assert_string_equal(mesh_config_text(&cx->arena, c), unequal_hosts);
}

static void test_a_rank_has_what_its_domain_or_host_or_file_says(void **state) {
    Ctx *cx = *state;
    const MeshConfig *c = parsed(cx, unequal_hosts, strlen(unequal_hosts));
    assert_true(config_rank_costs(c, 1).gflops == 40 && config_rank_costs(c, 0).gflops == 10);
    assert_true(config_rank_costs(c, 1).host_gbps == 0.1 + 0.2);
    assert_true(config_rank_costs(c, 1).network_gbps == config_costs(NULL).network_gbps);
    assert_true(config_rank_costs(c, 9).gflops == 40); /* It counts as on the first host. */
    LowerOptions o = {.config = c, .host_memory = 7};
    for (int rank = 0; rank < 4; rank++) {
        assert_int_equal(rank_threads(&o, rank), ((int[]){1, 3, 5, 1})[rank]);
        assert_int_equal(rank_memory_limit(&o, rank), rank == 1 ? 1536 << 20 : 1001);
    }
    o.threads = 2, o.memory_limit = 5000;
    assert_int_equal(rank_threads(&o, 2), 2);
    assert_int_equal(rank_memory_limit(&o, 0), 1001);
    assert_int_equal(rank_memory_limit(&o, 1), 5000);

    const MeshConfig *left = config_of_ranks(&cx->arena, c, (IntVec){(int[]){2, 1}, 2});
    assert_int_equal(config_site(left, 0)->threads, 5);
    assert_true(config_rank_costs(left, 1).gflops == 40);
    assert_int_not_equal(config_host(left, 0), config_host(left, 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(test_valid_texts),
        CONTEXT_TEST(test_invalid_texts),
        CONTEXT_TEST(test_texts_with_one_edit),
        CONTEXT_TEST(test_binary_and_text_give_one_configuration),
        CONTEXT_TEST(test_a_configuration_is_written_as_it_was_read),
        CONTEXT_TEST(test_a_rank_has_what_its_domain_or_host_or_file_says),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
