#include "driver/generate/prompt.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/files/data_file.h"
#include "base/text.h"
#include "formats/json.h"
#include "lowering/decoder/decoder.h"

#define SETTING(member, low, high, text)                                                           \
    {                                                                                              \
        .name = #member, .field = offsetof(Prompt, member),                                        \
        .is_whole = _Generic(((Prompt *)NULL)->member, int64_t                                     \
                             : true, double                                                        \
                             : false),                                                             \
        .least = (low), .most = (high), .expected = (text)                                         \
    }

const PromptSetting prompt_settings[] = {
    SETTING(max_tokens, 1, 1e9, "a whole number from 1 to 1000000000"),
    SETTING(temperature, 0, DBL_MAX, "a number from 0 on"),
    SETTING(top_k, 0, MAX_TOP_K, "a whole number up to 1024, or 0 for all tokens"),
    SETTING(top_p, 0, 1, "a probability, at most 1"),
    SETTING(min_p, 0, 1, "a probability, at most 1"),
    SETTING(repetition_penalty, 1e-3, 1e3, "a number from 0.001 to 1000"),
    SETTING(presence_penalty, -1e3, 1e3, "a number from -1000 to 1000"),
    SETTING(frequency_penalty, -1e3, 1e3, "a number from -1000 to 1000"),
    SETTING(seed, 0, INT64_MAX, "a whole number from 0 to 2^63 - 1"),
    SETTING(logprobs, 0, MAX_ALTERNATIVES, "a number of alternatives, from 0 to 20"),
    SETTING(ignore_end_tokens, 0, 1, "true or false"),
    {0},
};

/* NULL if there is none. */
static const PromptSetting *prompt_setting(const char *name) {
    for (const PromptSetting *s = prompt_settings; s->name; s++)
        if (same_text(s->name, name)) return s;
    return NULL;
}

bool prompt_set(Prompt *p, const PromptSetting *s, long double value) {
    if (!(value >= s->least && value <= s->most)) return false;
    if (s->is_whole && value != (long double)(int64_t)value) return false;
    void *field = (char *)p + s->field;
    if (s->is_whole)
        *(int64_t *)field = (int64_t)value;
    else
        *(double *)field = (double)value;
    return true;
}

long double prompt_get(const Prompt *p, const PromptSetting *s) {
    const void *field = (const char *)p + s->field;
    return s->is_whole ? (long double)*(const int64_t *)field : *(const double *)field;
}

double prompt_temperature(const Prompt *p) {
    if (p->temperature >= 0) return p->temperature;
    return p->top_k >= 0 || p->top_p >= 0 || p->min_p >= 0 ? 1 : 0;
}

static TokenIds copy_ids(Arena *a, TokenIds ids) {
    return (TokenIds){.at = COPY_ARRAY(a, int64_t, ids.at, ids.n), .n = ids.n, .capacity = ids.n};
}

Prompt prompt_copy(Arena *a, const Prompt *p) {
    Prompt copy = *p;
    copy.ids = copy_ids(a, p->ids);
    copy.end_tokens = copy_ids(a, p->end_tokens);
    copy.biases.at = COPY_ARRAY(a, LogitBias, p->biases.at, p->biases.n);
    copy.biases.capacity = p->biases.n;
    copy.encoder_inputs = (NamedTensors){0};
    for (int i = 0; i < p->encoder_inputs.n; i++) {
        Tensor t = p->encoder_inputs.at[i].tensor;
        t.data = COPY_ARRAY(a, char, t.data, type_bytes(&t.type));
        PUSH(a, &copy.encoder_inputs,
             (NamedTensor){arena_strdup(a, p->encoder_inputs.at[i].name), t});
    }
    return copy;
}

/* ---- A file of prompts */

static Status read_ids(Arena *a, Loc loc, const char *key, const json_t *list, TokenIds *out) {
    if (!json_is_array(list))
        return REFUSE(a->cx, loc, "\"%s\" must be a list of token ids, such as [464, 2068]", key);
    const int n = (int)json_array_size(list);
    *out = (TokenIds){.at = NEW_ARRAY(a, int64_t, n), .n = n, .capacity = n};
    for (int i = 0; i < n; i++) {
        const json_t *id = json_array_get(list, (size_t)i);
        out->at[i] = json_is_integer(id) ? json_integer_value(id) : -1;
        if (out->at[i] < 0)
            return REFUSE(a->cx, loc, "element %d of \"%s\" is not a whole number from 0 on", i,
                          key);
    }
    return STATUS_OK;
}

static Status read_biases(Arena *a, json_t *object, Prompt *p) {
    bool is_sound = json_is_object(object);
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        char *end;
        PUSH(a, &p->biases, (LogitBias){strtoll(key, &end, 10), json_number_value(value)});
        is_sound &= isdigit((unsigned char)*key) && !*end && json_is_number(value);
    }
    if (is_sound) return STATUS_OK;
    return REFUSE(a->cx, p->loc, "\"logit_bias\" must map ids to numbers, such as {\"464\": -5}");
}

static Status read_encoder_ids(Arena *a, const char *key, const json_t *list, Prompt *p) {
    TokenIds ids = {0};
    TRY(read_ids(a, p->loc, key, list, &ids));
    const Tensor row = {.type = {.dtype = DTYPE_I64, .rank = 2, .dims = {1, ids.n}},
                        .data = ids.at};
    PUSH(a, &p->encoder_inputs, (NamedTensor){IDS_INPUT, row});
    return STATUS_OK;
}

static Status read_member(Arena *a, const char *key, json_t *value, Prompt *p) {
    const PromptSetting *s = prompt_setting(key);
    if (!s && !has_word("ids encoder_ids end_tokens logit_bias", key)) {
        Text keys = {.arena = a};
        for (s = prompt_settings; s->name; s++) text_printf(&keys, ", %s", s->name);
        return REFUSE(a->cx, p->loc,
                      "unknown key \"%s\"; the keys are ids, encoder_ids, end_tokens, logit_bias%s",
                      key, keys.data);
    }
    if (json_is_null(value)) return STATUS_OK;
    if (same_text(key, "logit_bias")) return read_biases(a, value, p);
    if (same_text(key, "encoder_ids")) return read_encoder_ids(a, key, value, p);
    if (!s)
        return read_ids(a, p->loc, key, value, same_text(key, "ids") ? &p->ids : &p->end_tokens);
    long double number = json_is_integer(value) ? (long double)json_integer_value(value)
                         : json_is_real(value)  ? json_real_value(value)
                                                : NAN;
    if (s->field == offsetof(Prompt, ignore_end_tokens) && json_is_boolean(value))
        number = json_is_true(value);
    if (prompt_set(p, s, number)) return STATUS_OK;
    return REFUSE(a->cx, p->loc, "\"%s\" must be %s", key, s->expected);
}

static Status read_line(Arena *a, Arena *brief, const char *line, size_t length, Prompt *p) {
    json_error_t error;
    json_t *object = json_keep(brief, json_loadb(line, length, JSON_REJECT_DUPLICATES, &error));
    Loc loc = p->loc;
    if (!object) loc.column = error.column;
    if (!json_is_object(object) || !json_object_get(object, "ids"))
        return REFUSE(a->cx, loc,
                      "%s%sexpected a line such as {\"ids\": [464, 2068], "
                      "\"max_tokens\": 32}",
                      object ? "" : error.text, object ? "" : "; ");
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) TRY(read_member(a, key, value, p));
    if (p->max_tokens != LEFT_OUT) return STATUS_OK;
    return REFUSE(a->cx, p->loc, "has no \"max_tokens\"; give that, or --max-tokens for all lines");
}

Status prompts_read(Arena *a, const char *path, const Prompt *defaults, Prompts *out) {
    enum { MAX_FILE_BYTES = 1 << 30 };
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char *text = NULL;
    size_t length = 0;
    TRY(read_whole_file(a, path, MAX_FILE_BYTES, &text, &length));
    const char *end = text + length;
    const char *line = after_prefix(text, byte_order_mark) ? text + strlen(byte_order_mark) : text;
    Arena *brief = arena_child(a);
    *out = (Prompts){0};
    for (int number = 1; line < end; number++) {
        size_t n = strcspn(line, "\r\n");
        Prompt p = *defaults;
        p.loc = (Loc){.file = path, .line = number};
        if (line + n < end && !line[n])
            return REFUSE(a->cx, p.loc, "has a NUL byte; save the file as UTF-8");
        if (n > MAX_PROMPT_FILE_BYTES) return REFUSE(a->cx, p.loc, "is longer than 64 MiB");
        if (strspn(line, " \t") < n) {
            TRY(read_line(a, brief, line, n, &p));
            PUSH(a, out, p);
            arena_reset(brief);
        }
        line += n;
        if (line < end) line += after_prefix(line, "\r\n") ? 2 : 1;
    }
    if (out->n) return STATUS_OK;
    bool piped = same_text(path, "/dev/stdin");
    return REFUSE(a->cx, FILE_LOC(path), "holds no prompt%s",
                  piped ? "; the ranks that -n starts have no standard input" : "");
}
