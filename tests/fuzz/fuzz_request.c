/* Bodies of HTTP requests: compressed or not, a form or an inference request. */
#include "base/files/data_file.h"
#include "service/body.h"
#include "service/inference.h"
#include "tests/fuzz/fuzz.h"

/* Gives the inputs back as the outputs. A line break ends the JSON. */
static Status echo(Exchange *x) {
    Arena *a = x->arena;
    Signature s = {0};
    for (int t = 0; t < DTYPE_END; t++)
        if (dtype_is_valid(t))
            PUSH(a, &s.inputs, (Port){dtype_name((DType)t), {(DType)t, RANK_UNKNOWN}, true});
    s.outputs = s.inputs;
    const char *end = memchr(x->body, '\n', x->body_bytes);
    const char *length = end ? arena_printf(a, "%td", end + 1 - x->body) : NULL;
    if (length) PUSH(a, &x->headers, (Field){"Inference-Header-Content-Length", length});
    Inference request;
    TRY(inference_read(x, &s, &request));
    for (int i = 0; i < request.inputs.n; i++) {
        Tensor *t = &request.inputs.at[i].tensor;
        t->data = COPY_ARRAY(a, char, t->data, type_bytes(&t->type)); /* To align it. */
    }
    return inference_answer(x, "echo", &request, &request.inputs);
}

Status fuzz_file(Ctx *cx, const char *path) {
    enum { MAX_BODY = 1 << 20 };
    Arena *a = &cx->arena;
    Exchange x = {a, MAX_BODY, &(Budget){MAX_BODY}};
    TRY(read_whole_file(a, path, MAX_BODY, &x.body, &x.body_bytes));
    char first = x.body[0];
    x.body = COPY_ARRAY(a, char, x.body, x.body_bytes); /* Without a NUL after it. */
    if (first == 0x1f) PUSH(a, &x.headers, (Field){"Content-Encoding", "gzip"});
    TRY(body_decompress(&x));
    PUSH(a, &x.headers, (Field){"Content-Type", "multipart/form-data; boundary=b"});
    return first == '-' ? body_read_form(&x, &(Fields){0}) : echo(&x);
}
