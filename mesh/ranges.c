#include "mesh/ranges.h"

#include <stdlib.h>
#include <string.h>

#include "base/compare.h"

typedef struct SortedRange {
    int64_t begin;
    int64_t reach; /* The largest end of this range and those before it. */
    int index, part;
} SortedRange;

/* Both Range and SortedRange start with their begin, so compare_i64 orders them by it. */
static int by_begin_and_index(const void *a, const void *b) {
    int order = compare_i64(a, b);
    return order ? order : ((const SortedRange *)a)->index - ((const SortedRange *)b)->index;
}

static void append_merged(Arena *a, RangeVec list, RangeVec *all) {
    const int first = all->n;
    if (list.n) qsort(list.at, (size_t)list.n, sizeof *list.at, compare_i64);
    for (int i = 0; i < list.n; i++) {
        Range r = list.at[i], *last = all->n > first ? &all->at[all->n - 1] : NULL;
        if (range_length(r) == 0) continue;
        if (last && r.begin <= last->end)
            last->end = max_i64(last->end, r.end);
        else
            PUSH(a, all, r);
    }
}

const PartRanges *part_ranges_new(Arena *a, RangeVec *lists, int n_parts) {
    int *first = NEW_ARRAY(a, int, n_parts + 1);
    RangeVec all = {0};
    for (int part = 0; part < n_parts; part++) {
        append_merged(a, lists[part], &all);
        first[part + 1] = all.n;
    }
    int64_t *offsets = NEW_ARRAY(a, int64_t, all.n + 1);
    SortedRange *sorted = NEW_ARRAY(a, SortedRange, all.n + 1);
    for (int part = 0, i = 0; i < all.n; i++) {
        while (i == first[part + 1]) part++;
        /* Only differences within a part matter, so the total may wrap. */
        offsets[i + 1] = (int64_t)((uint64_t)offsets[i] + (uint64_t)range_length(all.at[i]));
        sorted[i] = (SortedRange){
            .begin = all.at[i].begin, .reach = all.at[i].end, .index = i, .part = part};
    }
    qsort(sorted, (size_t)all.n, sizeof *sorted, by_begin_and_index);
    for (int i = 1; i < all.n; i++) sorted[i].reach = max_i64(sorted[i].reach, sorted[i - 1].reach);
    PartRanges *p = NEW(a, PartRanges);
    *p = (PartRanges){
        .n_parts = n_parts, .first = first, .ranges = all.at, .offsets = offsets, .sorted = sorted};
    return p;
}

bool part_ranges_equal(const PartRanges *a, const PartRanges *b) {
    if (a == b) return true;
    size_t n = (size_t)a->first[a->n_parts];
    return a->n_parts == b->n_parts &&
           memcmp(a->first, b->first, (size_t)(a->n_parts + 1) * sizeof *a->first) == 0 &&
           (n == 0 || memcmp(a->ranges, b->ranges, n * sizeof *a->ranges) == 0);
}

static int64_t count_between(const PartRanges *p, int from, int to) {
    return (int64_t)((uint64_t)p->offsets[to] - (uint64_t)p->offsets[from]);
}

int64_t part_ranges_count(const PartRanges *p, int part) {
    return count_between(p, p->first[part], p->first[part + 1]);
}

Range part_ranges_hull(const PartRanges *p, int part) {
    int first = p->first[part], end = p->first[part + 1];
    return first == end ? (Range){0} : (Range){p->ranges[first].begin, p->ranges[end - 1].end};
}

int part_ranges_find(const PartRanges *p, int part, int64_t index) {
    int low = p->first[part], high = p->first[part + 1];
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (p->ranges[middle].end > index)
            high = middle;
        else
            low = middle + 1;
    }
    return low < p->first[part + 1] ? low : -1;
}

int64_t part_ranges_position(const PartRanges *p, int part, int64_t index) {
    int at = part_ranges_find(p, part, index);
    return count_between(p, p->first[part], at) + index - p->ranges[at].begin;
}

int part_ranges_next(const PartRanges *p, Range within, int *cursor) {
    const int n = p->first[p->n_parts];
    for (int high = *cursor ? 0 : n; *cursor < high;) {
        int middle = *cursor + (high - *cursor) / 2;
        if (p->sorted[middle].reach > within.begin)
            high = middle;
        else
            *cursor = middle + 1;
    }
    while (*cursor < n && p->sorted[*cursor].begin < within.end) {
        const SortedRange *s = &p->sorted[(*cursor)++];
        if (part_ranges_find(p, s->part, within.begin) == s->index) return s->part;
    }
    return -1;
}
