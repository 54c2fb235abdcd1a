#include "service/triton.h"

#include <inttypes.h>

#include "formats/json.h"
#include "service/inference.h"
#include "service/json_reader.h"
#include "service/tensor_json.h"

static void put_ports(Text *t, const char *key, const Ports *ports) {
    text_printf(t, ",\"%s\":[", key);
    for (int i = 0; i < ports->n; i++) {
        const Type *type = &ports->at[i].type;
        text_printf(t, "%s{\"name\":%s,\"data_type\":\"TYPE_%s\",\"dims\":[%s", i ? "," : "",
                    json_quoted(t->arena, ports->at[i].name), datatype_name(type->dtype),
                    type->rank == RANK_UNKNOWN ? "-1" : "");
        for (int d = 0; d < type->rank; d++)
            text_printf(t, "%s%" PRId64, d ? "," : "", max_i64(type->dims[d], -1));
        text_put(t, "],\"is_shape_tensor\":false");
        if (same_text(key, "input"))
            text_printf(t, ",\"format\":\"FORMAT_NONE\",\"optional\":%s",
                        ports->at[i].optional ? "true" : "false");
        text_put(t, "}");
    }
    text_put(t, "]");
}

/* A max_batch_size of 0 says that the dims are whole shapes, with no batch axis implied. */
const char *triton_config(Arena *a, const char *model, const Signature *s) {
    Text t = {.arena = a};
    text_printf(&t,
                "{\"name\":%s,\"platform\":\"meshc\",\"backend\":\"meshc\",\"max_batch_size\":0",
                json_quoted(a, model));
    put_ports(&t, "input", &s->inputs);
    put_ports(&t, "output", &s->outputs);
    text_put(&t, "}");
    return t.data;
}

const char *triton_statistics(Arena *a, const char *model, const struct Counts *c) {
    if (!model) return "{\"model_stats\":[]}";
    const int64_t done = c->buckets[N_BUCKETS - 1];
    const struct {
        const char *key;
        int64_t count;
        double seconds;
    } rows[] = {
        {"success", done, c->seconds},
        {"fail", c->failures, c->failed_seconds},
        {"queue", done, 0}, /* Requests wait in the ranks' pipeline, as a part of compute_infer. */
        {"compute_input", done, c->phases.reading},
        {"compute_infer", done, c->phases.running},
        {"compute_output", done, c->phases.answering},
        {"cache_hit", 0, 0},
        {"cache_miss", 0, 0},
    };
    Text t = {.arena = a};
    text_printf(&t,
                "{\"model_stats\":[{\"name\":%s,\"version\":\"" MODEL_VERSION
                "\",\"last_inference\":%" PRId64 ",\"inference_count\":%" PRId64
                ",\"execution_count\":%" PRId64 ",\"inference_stats\":{",
                json_quoted(a, model), c->latest_ms, done, done);
    for (int i = 0; i < COUNT_OF(rows); i++)
        text_printf(&t, "%s\"%s\":{\"count\":%" PRId64 ",\"ns\":%.0f}", i ? "," : "", rows[i].key,
                    rows[i].count, rows[i].seconds * 1e9);
    text_put(&t, "},\"batch_stats\":[]}]}");
    return t.data;
}

static Status read_ready(JsonReader *r, void *only_ready) { return json_read_bool(r, only_ready); }

Status triton_index(const Exchange *x, const char *model, bool is_ready, const char **out) {
    static const JsonMember members[] = {{"ready", read_ready}, {0}};
    bool only_ready = false;
    if (x->body_bytes) {
        JsonReader r = {
            .cx = x->arena->cx, .start = x->body, .at = x->body, .end = x->body + x->body_bytes};
        TRY(json_read_members(&r, "key", "a request", members, &only_ready));
        if (json_peek(&r)) return json_refuse(&r, "the end of the request");
    }
    *out = "[]";
    if (model && (is_ready || !only_ready))
        *out = arena_printf(x->arena,
                            "[{\"name\":%s,\"version\":\"" MODEL_VERSION "\",\"state\":\"%s\"}]",
                            json_quoted(x->arena, model), is_ready ? "READY" : "UNAVAILABLE");
    return STATUS_OK;
}
