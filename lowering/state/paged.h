/* The step program: a decoder as it generates, on a flat list of tokens from any sequences.
 *
 * A canonical decoder is an ordinary graph from `input_ids: i64[batch,seq]` to
 * `logits: f32[batch,seq,vocabulary]`, in which only `positions` and `causal_attention` know that
 * tokens form a sequence. Its step program is
 *
 *   @main(%input_ids: i64[1,tokens], %places: i32[tokens,4], %rows: i64[rows])
 *       -> %logits: f32[rows,vocabulary]
 *
 * `places` has a TokenPlace for each token, and `rows` the indices of the tokens whose logits are
 * wanted. All that follows the last attention runs on those alone. Padding has the id 0, the
 * position 0 and NO_PAGE; spare entries of `rows` may name any token.
 *
 * Each attention writes the keys and values of all the step's tokens to their pages, and then each
 * token attends to the positions up to its own. So a token may rely on others of the same step, or
 * of a step that is still in flight: every rank runs the steps in the order of their requests.
 * A sequence's tokens are fastest when they are adjacent and in order.
 *
 * The ranks remember each page's predecessor, so sequences that share a prefix share a chain of
 * full pages. Nothing is ever cleared: to reuse a page, or to take tokens back, just write those
 * positions again. A step that fails writes nowhere but at its own tokens' places. Those are then
 * undefined, as are the results of later steps that read them.
 *
 * A decoder with `cross_attention` also takes `%encoded: i32[tokens,4]`: for each token, the last
 * place of another chain, which a run of the encoder program has written. */
#pragma once

#include "ir/ir.h"
#include "kernels/paged/pages.h"

/* Whether @main has a `causal_attention`. */
bool is_canonical_decoder(const Module *source);

/* Whether @main has an op on pages. Such a program has no batch to split. */
bool is_step_program(const Module *m);

/* A new source module in `a`, to which the caller may append. The decoder's input is @main's first,
 * whatever its name, and its logits are the first result. Other inputs must have defaults. */
Status make_step_program(Arena *a, const Module *decoder, Module **out);

#define ENCODED_INPUT "encoded"
#define ENCODER_PLACES_INPUT "meshc.places"

/* `keys` gives the keys and values of each cross-attention in turn, as f32[1,length,heads,size].
 * Its encoder program, in `a`, also takes a TokenPlace for each of that length, and writes them
 * there, on the ranks where the lowered step program reads them. */
Module *make_encoder_program(Arena *a, const Module *keys, const Module *lowered_step);
