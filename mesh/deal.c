/* A part of share s finishes its k-th unit at time k / s. A deal is therefore known from the time
 * at which the units run out, and from how many of the parts that finish one just then get it. */
#include "mesh/deal.h"

/* Two different times are more than a tick apart. */
enum { TICK_BITS = 20 };
_Static_assert(MAX_SHARE *MAX_SHARE < 1 << TICK_BITS, "ticks are too long");

typedef struct {
    int64_t rounds; /* In each of which every part gets its share. */
    int tick;       /* The last of the next round by which the units have not run out. */
    int64_t spare;  /* The units that are left for the tick after it. */
} Deal;

/* Neighbouring parts that get equally many units. */
typedef struct {
    int first, end;
    int64_t start, each; /* The first part's first unit, and the units of each part. */
} Stretch;

static int64_t finished_by(int share, int tick) { return (int64_t)share * tick >> TICK_BITS; }

static int64_t all_finished_by(const MeshDim *dim, int tick) {
    int64_t units = 0;
    for (int part = 0; part < dim->size; part = dim->run_ends[part])
        units += (dim->run_ends[part] - part) * finished_by(dim->shares[part], tick);
    return units;
}

static Deal deal_of(const MeshDim *dim, int64_t units) {
    const int64_t round = all_finished_by(dim, 1 << TICK_BITS);
    Deal deal = {.rounds = units / round, .spare = units % round};
    for (int step = 1 << (TICK_BITS - 1); step; step /= 2)
        if (all_finished_by(dim, deal.tick + step) <= deal.spare) deal.tick += step;
    deal.spare -= all_finished_by(dim, deal.tick);
    return deal;
}

/* Moves on from `*s`, which starts as zeros. False after the last. */
static bool next_stretch(const MeshDim *dim, Deal *deal, Stretch *s) {
    if (s->end == dim->size) return false;
    s->start += (s->end - s->first) * s->each;
    s->first = s->end;
    s->end = dim->run_ends[s->first];
    const int share = dim->shares[s->first];
    s->each = deal->rounds * share + finished_by(share, deal->tick);
    if (deal->spare && finished_by(share, deal->tick + 1) > finished_by(share, deal->tick)) {
        s->end = (int)min_i64(s->end, s->first + deal->spare);
        s->each++;
        deal->spare -= s->end - s->first;
    }
    return true;
}

static bool is_by_shares(const MeshDim *dim, int64_t units) {
    return dim->shares && units != dim->size;
}

int64_t part_start(int64_t units, int n_parts, int part) {
    return units / n_parts * part + min_i64(part, units % n_parts);
}

Range dealt_units(const MeshDim *dim, int64_t units, int part) {
    if (!is_by_shares(dim, units))
        return (Range){part_start(units, dim->size, part), part_start(units, dim->size, part + 1)};
    Deal deal = deal_of(dim, units);
    Stretch s = {0};
    while (s.end <= part) next_stretch(dim, &deal, &s);
    const int64_t begin = s.start + (part - s.first) * s.each;
    return (Range){begin, begin + s.each};
}

int part_with_unit(const MeshDim *dim, int64_t units, int64_t unit) {
    if (!is_by_shares(dim, units)) {
        const int64_t small = units / dim->size, n_large = units % dim->size;
        return (int)(unit < n_large * (small + 1) ? unit / (small + 1) : (unit - n_large) / small);
    }
    Deal deal = deal_of(dim, units);
    for (Stretch s = {0}; next_stretch(dim, &deal, &s);)
        if (s.each && unit < s.start + (s.end - s.first) * s.each)
            return s.first + (int)((unit - s.start) / s.each);
    return dim->size - 1;
}

/* If all parts' counts have a common divisor, a deal of that much larger units ends as much
 * earlier, and so gives each part the same elements. */
int64_t coarsest_units(const MeshDim *dim, int64_t units) {
    if (!is_by_shares(dim, units)) return units % dim->size ? units : dim->size;
    Deal deal = deal_of(dim, units);
    int64_t divisor = 0, least = units;
    for (Stretch s = {0}; next_stretch(dim, &deal, &s);) {
        divisor = greatest_common_divisor(divisor, s.each);
        least = min_i64(least, s.each);
    }
    /* One for each part would be dealt evenly. */
    if (divisor == 0 || (units / divisor == dim->size && least == 0)) return units;
    return units / divisor;
}
