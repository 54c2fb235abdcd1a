#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "formats/folder.h"
#include "service/inference.h"
#include "service/tensor_json.h"

typedef struct {
    Exchange *x;
    const Signature *signature;
    Inference *request;
    char *binary, *end; /* What is left of the body after the JSON. */
    int64_t tensor_bytes;
} Reading;

/* An entry of "inputs" or "outputs", whose keys may come in any order. */
typedef struct {
    Arena *arena;
    const char *name;
    Type type;
    const char *data;     /* Where it starts in the JSON. */
    int64_t binary_bytes; /* Negative if not stated. */
    WantedOutput output;
} Entry;

static bool key_is(const JsonReader *r, const char *key) { return same_text(r->token, key); }

/* Many clients write null for what they leave out. */
static bool is_null(JsonReader *r) { return json_peek(r) == 'n'; }

static Status read_text(JsonReader *r, Arena *a, const char **out) {
    if (*out) return json_refuse(r, "each key only once");
    TRY(json_read_string(r));
    *out = arena_strdup(a, r->token);
    return STATUS_OK;
}

static Status read_dim(JsonReader *r, void *type) {
    Type *t = type;
    if (t->rank == MAX_RANK) return json_refuse(r, "a shape of at most 12 axes");
    return json_read_size(r, &t->dims[t->rank++]);
}

static Status read_entry_parameter(JsonReader *r, void *entry) {
    Entry *e = entry;
    if (is_null(r)) return json_skip(r);
    if (key_is(r, "binary_data_size")) return json_read_size(r, &e->binary_bytes);
    if (key_is(r, "classification") || key_is(r, "shared_memory_region"))
        return REFUSE(r->cx, NO_LOC, "the parameter \"%s\" is not supported", r->token);
    if (!key_is(r, "binary_data")) return json_skip(r);
    e->output.has_form = true;
    return json_read_bool(r, &e->output.binary);
}

static Status read_datatype(JsonReader *r, DType *out) {
    TRY(json_read_string(r));
    *out = datatype_from_name(r->token);
    if (*out != DTYPE_UNKNOWN) return STATUS_OK;
    return REFUSE(r->cx, NO_LOC,
                  "the datatype \"%s\" is not one of BOOL, INT8 to INT64, UINT8 to UINT64, FP16, "
                  "BF16, FP32 and FP64",
                  r->token);
}

static Status read_entry_member(JsonReader *r, void *entry) {
    Entry *e = entry;
    if (is_null(r)) return json_skip(r);
    if (key_is(r, "name")) return read_text(r, e->arena, &e->name);
    if (key_is(r, "datatype")) return read_datatype(r, &e->type.dtype);
    if (key_is(r, "parameters")) return json_object_each(r, read_entry_parameter, e);
    if (key_is(r, "shape")) {
        e->type.rank = 0;
        return json_array_each(r, read_dim, &e->type);
    }
    if (key_is(r, "data")) e->data = r->at;
    return json_skip(r);
}

static Status read_entry(JsonReader *r, Arena *a, const Ports *ports, const char *kind, Entry *e) {
    *e = (Entry){a, .type = UNKNOWN_TYPE, .binary_bytes = -1};
    TRY(json_object_each(r, read_entry_member, e));
    if (!e->name) return REFUSE(r->cx, NO_LOC, "an %s has no \"name\"", kind);
    const Port *port;
    return port_require(a, ports, kind, e->name, &port);
}

/* Axes of 0 count as 1, or an empty tensor could make the compiler plan for any size. */
static Status check_size(Reading *in, const Type *type) {
    double bytes = dtype_size(type->dtype);
    for (int d = 0; d < type->rank; d++) bytes *= (double)max_i64(type->dims[d], 1);
    if (bytes + (double)in->tensor_bytes > (double)in->x->max_body || !type_is_static(type))
        return exchange_refuse_size(in->x, "the size of the inputs, by their shapes,");
    in->tensor_bytes += type_bytes(type);
    return STATUS_OK;
}

static Status take_binary(Reading *in, const Entry *e, Tensor *t) {
    Arena *a = in->x->arena;
    int64_t bytes = type_bytes(&e->type);
    if (e->binary_bytes != bytes)
        return REFUSE(a->cx, NO_LOC, "its binary_data_size is %" PRId64 ", but %s takes %" PRId64,
                      e->binary_bytes, type_text(a, &e->type), bytes);
    if (bytes > in->end - in->binary)
        return REFUSE(a->cx, NO_LOC,
                      "it needs %" PRId64 " bytes, but only %td are left after the JSON, whose "
                      "length Inference-Header-Content-Length must state",
                      bytes, in->end - in->binary);
    *t = (Tensor){e->type, in->binary};
    in->binary += bytes;
    tensor_normalise_bools(t);
    return STATUS_OK;
}

static Status take_data(JsonReader *r, Reading *in, const Entry *e, Tensor *t) {
    if (e->type.dtype == DTYPE_UNKNOWN) return REFUSE(r->cx, NO_LOC, "it has no \"datatype\"");
    if (e->type.rank == RANK_UNKNOWN) return REFUSE(r->cx, NO_LOC, "it has no \"shape\"");
    if ((e->data != NULL) == (e->binary_bytes >= 0))
        return REFUSE(r->cx, NO_LOC, "it needs either \"data\" or a binary_data_size");
    TRY(check_size(in, &e->type));
    if (!e->data) return take_binary(in, e, t);
    TRY(tensor_allocate(in->x->arena, NO_LOC, &e->type, t));
    const char *next = r->at;
    r->at = e->data;
    TRY(tensor_read_json(r, t));
    r->at = next;
    return exchange_hold(in->x, type_bytes(&e->type));
}

static Status read_input(JsonReader *r, void *reading) {
    Reading *in = reading;
    Entry e;
    TRY(read_entry(r, in->x->arena, &in->signature->inputs, "input", &e));
    if (named_tensor_find(&in->request->inputs, e.name))
        return REFUSE(r->cx, NO_LOC, "the input \"%s\" is given twice", e.name);
    NamedTensor input = {e.name};
    Status status = take_data(r, in, &e, &input.tensor);
    if (status != STATUS_OK)
        return FAIL(r->cx, status, NO_LOC, "the input \"%s\": %s", e.name, r->cx->message);
    PUSH(in->x->arena, &in->request->inputs, input);
    return STATUS_OK;
}

static Status read_output(JsonReader *r, void *reading) {
    Reading *in = reading;
    Entry e;
    TRY(read_entry(r, in->x->arena, &in->signature->outputs, "output", &e));
    for (int i = 0; i < in->request->outputs.n; i++)
        if (same_text(in->request->outputs.at[i].name, e.name))
            return REFUSE(r->cx, NO_LOC, "the output \"%s\" is asked for twice", e.name);
    e.output.name = e.name;
    PUSH(in->x->arena, &in->request->outputs, e.output);
    return STATUS_OK;
}

static Status read_parameter(JsonReader *r, void *request) {
    if (is_null(r) || !key_is(r, "binary_data_output")) return json_skip(r);
    return json_read_bool(r, &((Inference *)request)->binary_outputs);
}

static Status read_member(JsonReader *r, void *reading) {
    Reading *in = reading;
    if (is_null(r)) return json_skip(r);
    if (key_is(r, "id")) return read_text(r, in->x->arena, &in->request->id);
    if (key_is(r, "inputs")) return json_array_each(r, read_input, in);
    if (key_is(r, "outputs")) return json_array_each(r, read_output, in);
    if (key_is(r, "parameters")) return json_object_each(r, read_parameter, in->request);
    return json_skip(r);
}

static Status measure_json(Exchange *x, size_t *out) {
    const char *stated = exchange_header(x, "Inference-Header-Content-Length");
    *out = x->body_bytes;
    if (!stated) return STATUS_OK;
    char *end;
    *out = strtoull(stated, &end, 10);
    if (*stated >= '0' && *stated <= '9' && !*end && *out <= x->body_bytes) return STATUS_OK;
    return REFUSE(
        x->arena->cx, NO_LOC,
        "Inference-Header-Content-Length is \"%s\", but must be the length of the JSON at "
        "the start of the body, which has %zu bytes",
        stated, x->body_bytes);
}

Status inference_read(Exchange *x, const Signature *s, Inference *out) {
    *out = (Inference){0};
    size_t json_bytes = 0;
    TRY(measure_json(x, &json_bytes));
    Reading in = {x, s, out, x->body + json_bytes, x->body + x->body_bytes};
    JsonReader r = {x->arena->cx, x->body, x->body, x->body + json_bytes};
    TRY(json_object_each(&r, read_member, &in));
    json_peek(&r);
    if (r.at != r.end) return json_refuse(&r, "the end");
    if (in.binary != in.end)
        return REFUSE(r.cx, NO_LOC, "the body's last %td bytes belong to no input",
                      in.end - in.binary);
    return signature_check(x->arena, s, &out->inputs);
}
