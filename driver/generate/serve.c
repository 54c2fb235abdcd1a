#include "driver/generate/serve.h"

#include <poll.h>

#include "driver/workers/wire.h"

/* Before the names of the encoder's inputs, in a request. */
#define ENCODER_PREFIX "encoder."

/* How long an idle rank 0 waits for a request before it loads a program, or checks on its peers. */
enum { WARM_AFTER_MS = 20, IDLE_MS = 250 };

/* Of which the alternatives that the request has asked for are sent. */
typedef struct {
    int32_t finish, n_cached, n_alternatives;
    ScoredToken chosen, alternatives[MAX_ALTERNATIVES];
} StreamedToken;

typedef struct {
    uint64_t tag;
    Sequence *sequence; /* NULL while this is unused. */
    int64_t n_alternatives;
} Stream;

typedef struct {
    Arena *arena, *brief;
    Generator *generator;
    int socket;
    VEC(Stream *) streams;
} Server;

/* ---- Replies. If the pool has gone, the next request tells. */

static void add_numbers(Arena *a, NamedTensors *to, const char *name, const int64_t *at, int n) {
    const Tensor t = {.type = {DTYPE_I64, 1, {n}}, .data = COPY_ARRAY(a, int64_t, at, n)};
    PUSH(a, to, (NamedTensor){name, t});
}

static NamedTensors facts_of(Arena *a, const Generator *g) {
    const GeneratorLimits limits = generator_limits(g);
    const GeneratorCounters counters = generator_counters(g);
    int64_t *ends = NEW_ARRAY(a, int64_t, limits.end_tokens.n);
    for (int i = 0; i < limits.end_tokens.n; i++) ends[i] = limits.end_tokens.at[i];
    NamedTensors facts = {0};
    add_numbers(a, &facts, "end_tokens", ends, limits.end_tokens.n);
    add_numbers(a, &facts, "context_length", &limits.context_length, 1);
    add_numbers(a, &facts, "vocabulary_size", &limits.vocabulary, 1);
#define ADD_COUNTER(name) add_numbers(a, &facts, #name, &counters.name, 1);
    EACH_COUNTER(ADD_COUNTER)
#undef ADD_COUNTER
    return facts;
}

static void reply(const Server *s, uint64_t tag, Status status) {
    const FrameHeader header = {.kind = FRAME_REPLY, .status = status, .tag = tag};
    wire_send_text(s->socket, header, status == STATUS_OK ? "" : s->arena->cx->message);
}

static void send_piece(const Server *s, uint64_t tag, const StreamedToken *token, size_t bytes) {
    wire_send_bytes(s->socket, (FrameHeader){.kind = FRAME_STREAM, .tag = tag, .body_bytes = bytes},
                    token);
}

static Status send_token(Ctx *cx, const TokenEvent *event, void *server) {
    (void)cx;
    Stream *stream = event->tag;
    const Choice *c = event->choice;
    if (c) {
        StreamedToken token = {.finish = (int32_t)event->finish,
                               .n_cached = event->n_cached,
                               .n_alternatives = c->n_alternatives,
                               .chosen = c->chosen};
        for (int i = 0; i < c->n_alternatives; i++) token.alternatives[i] = c->alternatives[i];
        send_piece(server, stream->tag, &token,
                   offsetof(StreamedToken, alternatives) +
                       (size_t)stream->n_alternatives * sizeof(ScoredToken));
        if (!event->finish) return STATUS_OK;
    }
    reply(server, stream->tag, event->status);
    stream->sequence = NULL;
    return STATUS_OK;
}

/* ---- Requests */

static void add_port(Arena *a, Ports *ports, const char *name, DType dtype, int64_t length) {
    PUSH(a, ports, (Port){.name = name, .type = {dtype, 1, {length}}, .optional = true});
}

static Signature signature_of(Arena *a, const Generator *g) {
    Signature s = {.distribution = ""};
    add_port(a, &s.inputs, "ids", DTYPE_I64, DIM_UNKNOWN);
    add_port(a, &s.inputs, "end_tokens", DTYPE_I64, DIM_UNKNOWN);
    add_port(a, &s.inputs, "biased_tokens", DTYPE_I64, DIM_UNKNOWN);
    add_port(a, &s.inputs, "logit_bias", DTYPE_F64, DIM_UNKNOWN);
    for (const PromptSetting *setting = prompt_settings; setting->name; setting++)
        add_port(a, &s.inputs, setting->name, setting->is_whole ? DTYPE_I64 : DTYPE_F64, 1);
    const Module *encoder = generator_encoder(g);
    for (int i = 0; encoder && i < module_main(encoder)->body.args.n; i++) {
        const Value *arg = module_main(encoder)->body.args.at[i];
        PUSH(a, &s.inputs,
             (Port){.name = arena_printf(a, ENCODER_PREFIX "%s", arg->name),
                    .type = {.dtype = arg->type.dtype, .rank = RANK_UNKNOWN},
                    .optional = true});
    }
    const NamedTensors facts = facts_of(a, g);
    for (int i = 0; i < facts.n; i++)
        add_port(a, &s.outputs, facts.at[i].name, DTYPE_I64, DIM_UNKNOWN);
    return s;
}

static TokenIds ids_of(const NamedTensors *inputs, const char *name) {
    const Tensor *t = &named_tensor_find(inputs, name)->tensor;
    return (TokenIds){.at = t->data, .n = (int)min_i64(t->type.dims[0], INT32_MAX)};
}

static Status read_prompt(Arena *a, const NamedTensors *inputs, Prompt *p) {
    *p = DEFAULT_PROMPT;
    p->ids = ids_of(inputs, "ids");
    p->end_tokens = ids_of(inputs, "end_tokens");
    const TokenIds biased = ids_of(inputs, "biased_tokens");
    const double *biases = named_tensor_find(inputs, "logit_bias")->tensor.data;
    for (int i = 0; i < biased.n; i++) PUSH(a, &p->biases, (LogitBias){biased.at[i], biases[i]});
    for (int i = 0; i < inputs->n; i++) {
        const char *name = after_prefix(inputs->at[i].name, ENCODER_PREFIX);
        if (name) PUSH(a, &p->encoder_inputs, (NamedTensor){name, inputs->at[i].tensor});
    }
    for (const PromptSetting *s = prompt_settings; s->name; s++) {
        const NamedTensor *given = named_tensor_find(inputs, s->name);
        if (!given) continue;
        const Tensor *t = &given->tensor;
        if (!prompt_set(p, s, s->is_whole ? (long double)tensor_int(t, 0) : tensor_double(t, 0)))
            return FAIL(a->cx, STATUS_USAGE, NO_LOC, "%s must be %s, but is %.10g", s->name,
                        s->expected, tensor_double(t, 0));
    }
    return STATUS_OK;
}

static Stream *unused_stream(Server *s) {
    for (int i = 0; i < s->streams.n; i++)
        if (!s->streams.at[i]->sequence) return s->streams.at[i];
    Stream *stream = NEW(s->arena, Stream);
    PUSH(s->arena, &s->streams, stream);
    return stream;
}

static Status open_stream(Server *s, uint64_t tag, const NamedTensors *inputs) {
    Prompt p;
    TRY(read_prompt(s->brief, inputs, &p));
    TRY(generator_check(s->generator, &p));
    Stream *stream = unused_stream(s);
    *stream = (Stream){.tag = tag,
                       .sequence = generator_add(s->generator, &p, stream),
                       .n_alternatives = max_i64(p.logprobs, 0)};
    send_piece(s, tag, NULL, 0);
    return STATUS_OK;
}

static void cancel_stream(Server *s, uint64_t tag) {
    for (int i = 0; i < s->streams.n; i++) {
        Stream *stream = s->streams.at[i];
        if (!stream->sequence || stream->tag != tag) continue;
        generator_cancel(s->generator, stream->sequence);
        stream->sequence = NULL;
        reply(s, tag, STATUS_OK);
    }
}

/* One that has begun to arrive is being written without a pause, so the rest of it is awaited. */
static bool take_request(Server *s) {
    Frame f;
    if (!wire_receive(s->socket, &f.header, sizeof f.header)) return false;
    arena_reset(s->brief);
    f.body = arena_alloc(s->brief, 1, f.header.body_bytes + 1);
    if (!wire_receive(s->socket, f.body, f.header.body_bytes)) return false;
    const NamedTensors inputs = unpack_tensors(s->brief, &f);
    if (f.header.kind == FRAME_CANCEL) {
        cancel_stream(s, f.header.tag);
    } else if (inputs.n) {
        Status status = open_stream(s, f.header.tag, &inputs);
        if (status != STATUS_OK) reply(s, f.header.tag, status);
    } else {
        const NamedTensors facts = facts_of(s->brief, s->generator);
        wire_send(s->socket, f.header.tag, pack_tensors(s->brief, FRAME_REPLY, &facts));
    }
    return true;
}

static bool has_request(const Server *s, int timeout_ms) {
    return poll(&(struct pollfd){s->socket, POLLIN}, 1, timeout_ms) > 0;
}

Status generator_serve(Ctx *cx, Generator *g, Session *session, const ExecutorOptions *executor,
                       int socket) {
    enum { MOST_REQUESTS_AT_ONCE = 256 }; /* So that a flood of them holds no step up. */
    Server s = {
        .arena = &cx->arena, .brief = arena_child(&cx->arena), .generator = g, .socket = socket};
    TRY(generator_load(g, session, executor, (TokenListener){send_token, &s}));
    const Signature signature = signature_of(s.brief, g);
    wire_send(socket, 0, pack_signature(s.brief, &signature));
    for (;;) {
        const bool is_warm = generator_is_warm(g);
        if (generator_is_idle(g) && !has_request(&s, is_warm ? IDLE_MS : WARM_AFTER_MS) && !is_warm)
            generator_warm_up(g);
        for (int i = 0; i < MOST_REQUESTS_AT_ONCE && has_request(&s, 0); i++)
            if (!take_request(&s)) return STATUS_OK;
        TRY(generator_poll(g));
    }
}
