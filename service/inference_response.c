#include <inttypes.h>

#include "base/text.h"
#include "formats/json.h"
#include "service/inference.h"
#include "service/tensor_json.h"

enum { MAX_JSON_ELEMENTS = 1 << 25 }; /* In one response. */

/* Leaves the object open. The protocol cannot say that a rank is unknown, so that is one axis. */
static const char *open_tensor(Arena *a, bool first, const char *name, const Type *type) {
    Text t = {.arena = a};
    text_printf(&t, "%s{\"name\":%s,\"datatype\":\"%s\",\"shape\":[%s", first ? "" : ",",
                json_quoted(a, name), datatype_name(type->dtype),
                type->rank == RANK_UNKNOWN ? "-1" : "");
    for (int d = 0; d < type->rank; d++)
        text_printf(&t, "%s%" PRId64, d ? "," : "", max_i64(type->dims[d], -1));
    text_put(&t, "]");
    return t.data;
}

static void add_ports(Exchange *x, const Ports *ports) {
    for (int i = 0; i < ports->n; i++) {
        exchange_add_text(x, open_tensor(x->arena, i == 0, ports->at[i].name, &ports->at[i].type));
        exchange_add_text(x, ports->at[i].optional ? ",\"optional\":true}" : "}");
    }
}

void answer_model_metadata(Exchange *x, const char *model, const Signature *s) {
    exchange_add_header(x, "Content-Type", "application/json");
    exchange_add_text(x, arena_printf(x->arena,
                                      "{\"name\":%s,\"versions\":[\"" MODEL_VERSION
                                      "\"],\"platform\":\"meshc\",\"inputs\":[",
                                      json_quoted(x->arena, model)));
    add_ports(x, &s->inputs);
    exchange_add_text(x, "],\"outputs\":[");
    add_ports(x, &s->outputs);
    exchange_add_text(x, "]}");
}

typedef struct {
    const NamedTensor *output;
    bool binary;
} Chosen;

typedef VEC(Chosen) Choice;

static Status choose(Exchange *x, const Inference *request, const NamedTensors *outputs,
                     Choice *out) {
    for (int i = 0; request->outputs.n == 0 && i < outputs->n; i++)
        PUSH(x->arena, out, (Chosen){&outputs->at[i], request->binary_outputs});
    for (int i = 0; i < request->outputs.n; i++) {
        const WantedOutput *w = &request->outputs.at[i];
        Chosen c = {named_tensor_find(outputs, w->name),
                    w->has_form ? w->binary : request->binary_outputs};
        if (!c.output) return REFUSE(x->arena->cx, NO_LOC, "the run gave no \"%s\"", w->name);
        PUSH(x->arena, out, c);
    }
    int64_t elements = 0;
    for (int i = 0; i < out->n; i++)
        if (!out->at[i].binary) elements += type_elements(&out->at[i].output->tensor.type);
    if (elements <= MAX_JSON_ELEMENTS) return STATUS_OK;
    return ANSWER_FAILURE(x, HTTP_TOO_LARGE,
                          "the outputs have %" PRId64 " elements, above the limit of %d for JSON; "
                          "ask for them as binary data",
                          elements, MAX_JSON_ELEMENTS);
}

static Status add_output(Exchange *x, bool first, Chosen c) {
    const Tensor *t = &c.output->tensor;
    exchange_add_text(x, open_tensor(x->arena, first, c.output->name, &t->type));
    if (c.binary) {
        exchange_add_text(x, arena_printf(x->arena,
                                          ",\"parameters\":{\"binary_data_size\":%" PRId64 "}}",
                                          type_bytes(&t->type)));
        return STATUS_OK;
    }
    char *text = NULL;
    size_t length = 0;
    TRY(tensor_write_json(x->arena, t, &text, &length));
    exchange_add_text(x, ",\"data\":");
    exchange_add_bytes(x, text, length);
    exchange_add_text(x, "}");
    return exchange_hold(x, (int64_t)length);
}

Status inference_answer(Exchange *x, const char *model, const Inference *request,
                        const NamedTensors *outputs) {
    Arena *a = x->arena;
    for (int i = 0; i < outputs->n; i++)
        TRY(exchange_hold(x, type_bytes(&outputs->at[i].tensor.type)));
    Choice choice = {0};
    TRY(choose(x, request, outputs, &choice));
    const char *id = request->id ? arena_printf(a, "\"id\":%s,", json_quoted(a, request->id)) : "";
    exchange_add_text(x, arena_printf(a,
                                      "{%s\"model_name\":%s,\"model_version\":\"" MODEL_VERSION
                                      "\",\"outputs\":[",
                                      id, json_quoted(a, model)));
    for (int i = 0; i < choice.n; i++) TRY(add_output(x, i == 0, choice.at[i]));
    exchange_add_text(x, "]}");

    size_t json_bytes = 0;
    for (int i = 0; i < x->response.n; i++) json_bytes += x->response.at[i].iov_len;
    bool any_binary = false;
    for (int i = 0; i < choice.n; i++) {
        const Tensor *t = &choice.at[i].output->tensor;
        if (choice.at[i].binary) exchange_add_bytes(x, t->data, (size_t)type_bytes(&t->type));
        any_binary |= choice.at[i].binary;
    }
    exchange_add_header(x, "Content-Type",
                        any_binary ? "application/octet-stream" : "application/json");
    if (any_binary)
        exchange_add_header(x, "Inference-Header-Content-Length",
                            arena_printf(a, "%zu", json_bytes));
    return STATUS_OK;
}
