#include "formats/language/rotary.h"

#include <math.h>

Rotary rotary_new(Arena *a, int64_t pairs, double base) {
    Rotary r = {.pairs = pairs, .frequencies = NEW_ARRAY(a, double, pairs), .gain = 1};
    for (int64_t i = 0; i < pairs; i++) r.frequencies[i] = pow(base, -(double)i / (double)pairs);
    return r;
}

void rotary_scale_linear(Rotary *r, double factor) {
    for (int64_t i = 0; i < r->pairs; i++) r->frequencies[i] /= factor;
}

void rotary_scale_each(Rotary *r, const double *factors) {
    for (int64_t i = 0; i < r->pairs; i++) r->frequencies[i] /= factors[i];
}

/* From unchanged, for a `share` of 0 or less, to slower by the whole factor, for 1 or more. */
static double slowed(double frequency, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    return frequency * (1 - share + share / factor);
}

void rotary_scale_llama3(Rotary *r, Stretch s) {
    for (int64_t i = 0; i < r->pairs; i++) {
        double turns = s.original_context * r->frequencies[i] / (2 * M_PI);
        r->frequencies[i] =
            slowed(r->frequencies[i], s.factor, (s.high - turns) / (s.high - s.low));
    }
}

static double pair_that_turns(const Rotary *r, double times, double context, double base) {
    return (double)r->pairs * log(context / (2 * M_PI * times)) / log(base);
}

void rotary_scale_yarn(Rotary *r, Stretch s, double base, bool truncate) {
    double first = pair_that_turns(r, s.high, s.original_context, base);
    double last = pair_that_turns(r, s.low, s.original_context, base);
    first = fmax(truncate ? floor(first) : first, 0);
    last = fmin(truncate ? ceil(last) : last, 2 * (double)r->pairs - 1);
    double width = last == first ? 1e-3 : last - first;
    for (int64_t i = 0; i < r->pairs; i++)
        r->frequencies[i] = slowed(r->frequencies[i], s.factor, ((double)i - first) / width);
}

double yarn_gain(double factor, double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * log(factor);
}

double longrope_gain(double factor, double original_context) {
    return factor <= 1 ? 1 : sqrt(1 + log(factor) / log(original_context));
}
