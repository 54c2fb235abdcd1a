#include "driver/generate/encoder.h"

#include <inttypes.h>

#include "driver/inputs.h"
#include "formats/tensors/tensor_convert.h"
#include "ir/append.h"
#include "ir/by_name.h"
#include "ir/sketch.h"
#include "lowering/canonical/equal_lists.h"
#include "lowering/decoder/decoder.h"
#include "lowering/graph.h"
#include "lowering/state/paged.h"

#define STATES_OUTPUT "last_hidden_state"

/* As many as the largest pool holds. */
enum { MAX_ENCODED = 1 << 21 };

struct Encoder {
    Arena *arena, *brief, *typing;
    Module *keys;    /* From the encoder's inputs to the keys and values. */
    Module *program; /* Once it is loaded. */
    const char *path;
    NamedTensors given;
    bool is_masked; /* The decoder takes a mask of the encoder's output. */
    Map lengths;    /* Of that output, by the shapes of the inputs. */
};

Status encoder_new(Arena *a, const Model *encoder, const Module *decoder, const NamedTensors *given,
                   Module **canonical, Encoder **out) {
    Module *m = encoder->source, *keys = NULL;
    Func *entry = module_main(m);
    if (m->meshes.n || !entry->body.results.n || model_input(m, STATES_INPUT))
        return REFUSE(a->cx, FILE_LOC(m->path),
                      "an encoder must have an output, no meshes of its own, and no input "
                      "\"" STATES_INPUT "\", which is the decoder's");
    TRY(make_decoder_of_encoder(a, decoder, canonical, &keys));
    for (int i = 0; i < entry->result_names.n; i++)
        if (same_text(entry->result_names.at[i], STATES_OUTPUT))
            entry->body.results.at[0] = entry->body.results.at[i];
    entry->body.results.n = entry->result_names.n = 1;
    entry->result_names.at[0] = STATES_INPUT;
    Encoder *e = *out = NEW(a, Encoder);
    *e = (Encoder){.arena = a,
                   .brief = arena_child(a),
                   .typing = arena_child(a),
                   .path = m->path,
                   .given = *given,
                   .is_masked = model_input(decoder, STATES_MASK_INPUT)};
    TRY(module_append(&(Joined){.module = m}, keys));
    m->path = e->path;
    e->keys = with_lists_merged(a, m, encoder->options);
    return STATUS_OK;
}

const Module *encoder_source(const Encoder *e) { return e->keys; }

NamedTensors encoder_inputs(const Encoder *e, const Prompt *p) {
    return p->encoder_inputs.n ? p->encoder_inputs : e->given;
}

/* ---- A sequence's inputs */

static Status add_input(const Encoder *e, Arena *a, Loc loc, NamedTensor input, NamedTensors *to) {
    const Value *arg = model_input(e->keys, input.name);
    Type *type = &input.tensor.type;
    if (!arg) return REFUSE(a->cx, loc, "%s has no input \"%s\"", e->path, input.name);
    if (type->rank == arg->type.rank - 1) {
        memmove(type->dims + 1, type->dims, (size_t)type->rank++ * sizeof *type->dims);
        type->dims[0] = 1;
    }
    if (!type_elements(type))
        return REFUSE(a->cx, loc, "the encoder's input \"%s\" is empty", input.name);
    if (!to->n && type->rank > 1 && type->dims[0] > 1)
        return REFUSE(a->cx, loc,
                      "the encoder's input \"%s\" is %s, but a prompt takes a batch of 1",
                      input.name, type_text(a, type));
    TRY(tensor_convert_input(a, loc, arg->name, arg->type.dtype, &input.tensor));
    PUSH(a, to, (NamedTensor){arg->name, input.tensor});
    return STATUS_OK;
}

static Status add_ones(Arena *a, const char *name, Type type, NamedTensors *to) {
    NamedTensor made = {.name = name};
    TRY(tensor_allocate(a, NO_LOC, &type, &made.tensor));
    for (int64_t i = 0; i < type_elements(&type); i++)
        element_set_int(type.dtype, made.tensor.data, i, 1);
    PUSH(a, to, made);
    return STATUS_OK;
}

static Status complete_inputs(const Encoder *e, Arena *a, Loc loc, NamedTensors *inputs) {
    const ValueVec args = main_body(e->keys)->args;
    const Value *mask = model_input(e->keys, MASK_INPUT);
    if (mask && !named_tensor_find(inputs, MASK_INPUT) && inputs->n &&
        inputs->at[0].tensor.type.rank > 1) {
        const Type type = {.dtype = mask->type.dtype ? mask->type.dtype : DTYPE_I64,
                           .rank = 2,
                           .dims = {1, inputs->at[0].tensor.type.dims[1]}};
        TRY(add_ones(a, MASK_INPUT, type, inputs));
    }
    const bool *is_missing = inputs_missing(a, e->keys, inputs);
    for (int i = 0; i < args.n; i++)
        if (is_missing[i] && (args.at[i] != mask || args.n == 1))
            return REFUSE(
                a->cx, loc,
                "the encoder's input \"%s\" is missing; give it with --input NAME=FILE, "
                "%sor as encoder_inputs in Python",
                args.at[i]->name,
                same_text(args.at[i]->name, IDS_INPUT) ? "as \"encoder_ids\" in --prompts, " : "");
    return STATUS_OK;
}

static Status find_length(Encoder *e, const NamedTensors *inputs, int *out) {
    static const LowerOptions no_options;
    Arena *brief = e->typing;
    Sketch shapes = {.arena = brief};
    for (int i = 0; i < inputs->n; i++) {
        const Type *type = &inputs->at[i].tensor.type;
        sketch_word(&shapes, (uint64_t)model_input(e->keys, inputs->at[i].name)->index);
        sketch_bytes(&shapes, type->dims, type->rank * (int64_t)sizeof *type->dims);
    }
    const size_t bytes = (size_t)shapes.words.n * sizeof *shapes.words.at;
    const int *known = map_get(&e->lengths, shapes.words.at, bytes);
    Status status = STATUS_OK;
    if (known) {
        *out = *known;
    } else {
        Lowering l = lowering_start(brief->cx, module_clone(brief, e->keys), &no_options,
                                    (Shapes){.inputs = *inputs});
        status = lower_to(&l, FORM_TYPED);
        if (status == STATUS_OK)
            *out = (int)min_i64(main_body(l.module)->results.at[0]->type.dims[1], MAX_ENCODED);
        if (status == STATUS_OK && !l.shape_inputs.n)
            *map_slot(e->arena, &e->lengths, shapes.words.at, bytes) =
                COPY_ARRAY(e->arena, int, out, 1);
    }
    arena_reset(brief);
    return status;
}

static Status check_mask(Arena *a, Loc loc, const Encoding *encoding) {
    const Tensor *mask = &encoding->mask;
    if (type_elements(&mask->type) != encoding->length)
        return REFUSE(a->cx, loc,
                      "the encoder's \"" MASK_INPUT
                      "\" is %s, but the decoder needs one for the %d "
                      "rows of its output",
                      type_text(a, &mask->type), encoding->length);
    bool has_one = false, has_other = false;
    for (int i = 0; i < encoding->length; i++) {
        has_one |= tensor_double(mask, i) == 1;
        has_other |= tensor_double(mask, i) != 1 && tensor_double(mask, i) != 0;
    }
    if (has_one && !has_other) return STATUS_OK;
    return REFUSE(a->cx, loc,
                  "the encoder's \"" MASK_INPUT "\" must be ones and zeros, and not just zeros");
}

Status encoder_prepare(Encoder *e, Arena *a, const Prompt *p, Encoding *out) {
    const NamedTensors given = encoder_inputs(e, p);
    *out = (Encoding){0};
    for (int i = 0; i < given.n; i++) TRY(add_input(e, a, p->loc, given.at[i], &out->inputs));
    TRY(complete_inputs(e, a, p->loc, &out->inputs));
    TRY(find_length(e, &out->inputs, &out->length));
    if (!out->length) return REFUSE(a->cx, p->loc, "the encoder's output is empty");
    if (!e->is_masked || !named_tensor_find(&given, MASK_INPUT)) return STATUS_OK;
    out->mask = named_tensor_find(&out->inputs, MASK_INPUT)->tensor;
    return check_mask(a, p->loc, out);
}

/* ---- Runs */

Request encoder_request(const Encoder *e, Arena *a, const Encoding *encoding,
                        const PageChain *pages) {
    const int length = encoding->length;
    TokenPlace *places = NEW_ARRAY(a, TokenPlace, length);
    uint32_t hidden = 0; /* A page keeps that of its last token. */
    for (int i = 0; pages && i < length; i++) {
        if (i % PAGE_TOKENS == 0) hidden = 0;
        if (encoding->mask.data && tensor_double(&encoding->mask, i) == 0)
            hidden |= 1U << i % PAGE_TOKENS;
        places[i] = chain_place(pages, i);
        places[i].hidden = hidden;
    }
    Request r = {.encoder = e->program, .runs = pages != NULL};
    for (int i = 0; i < encoding->inputs.n; i++) PUSH(a, &r.inputs, encoding->inputs.at[i]);
    const Tensor t = {.type = {.dtype = DTYPE_I32, .rank = 2, .dims = {length, PLACE_FIELDS}},
                      .data = places};
    PUSH(a, &r.inputs, (NamedTensor){ENCODER_PLACES_INPUT, t});
    return r;
}

/* With 1 for each length that the encoder leaves open. */
static Status guess_encoding(Encoder *e, Arena *a, Encoding *out) {
    Prompt p = DEFAULT_PROMPT;
    const ValueVec args = main_body(e->keys)->args;
    const bool *is_missing = inputs_missing(a, e->keys, &p.encoder_inputs);
    for (int i = 0; i < args.n && !e->given.n; i++) {
        Type type = args.at[i]->type;
        if (!is_missing[i] || type.rank < 0 || !type.dtype) continue;
        for (int axis = 0; axis < type.rank; axis++) type.dims[axis] = max_i64(type.dims[axis], 1);
        TRY(add_ones(a, args.at[i]->name, type, &p.encoder_inputs));
    }
    return encoder_prepare(e, a, &p, out);
}

static int64_t input_bytes(NamedTensors inputs) {
    int64_t bytes = 0;
    for (int i = 0; i < inputs.n; i++) bytes += type_bytes(&inputs.at[i].tensor.type);
    return bytes;
}

static Status load_in(Encoder *e, Arena *a, Session *s, const Prompts *expected) {
    Encoding encoding;
    const Prompt *longest = expected ? expected->at : NULL;
    for (int i = 1; longest && i < expected->n; i++)
        if (input_bytes(encoder_inputs(e, &expected->at[i])) >
            input_bytes(encoder_inputs(e, longest)))
            longest = &expected->at[i];
    const Status status =
        longest ? encoder_prepare(e, a, longest, &encoding) : guess_encoding(e, a, &encoding);
    /* An encoder may need sizes that it does not state. The first prompt then loads it. */
    if (status != STATUS_OK) return longest || e->given.n ? status : STATUS_OK;
    const Reply *reply;
    session_submit(s, encoder_request(e, a, &encoding, NULL));
    return session_wait(s, &reply);
}

Status encoder_load(Encoder *e, Session *s, const Prompts *expected) {
    e->program = make_encoder_program(e->arena, e->keys, session_compiled(s)->lowered);
    const Status status = load_in(e, e->brief, s, expected);
    arena_reset(e->brief);
    return status;
}
