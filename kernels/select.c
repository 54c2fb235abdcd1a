#include "kernels/select.h"

#include <math.h>
#include <string.h>

static Job single_block(bool (*run)(const void *, const Work *), const void *params,
                        size_t scratch_bytes) {
    return (Job){.run = run, .params = params, .n_blocks = 1, .scratch_bytes = scratch_bytes};
}

static void end_list(int64_t *list, int64_t count, int64_t room, int64_t *out) {
    for (int64_t i = count; i < room; i++) list[i] = 0;
    *out = count;
}

static bool run_true_indices(const void *params, const Work *w) {
    const int64_t n = *(const int64_t *)params;
    const uint8_t *x = w->data[0];
    int64_t *list = w->data[1], count = 0;
    for (int64_t i = 0; i < n; i++) list[count] = i, count += x[i] != 0;
    end_list(list, count, n, w->data[2]);
    return true;
}

Job true_indices_job(Arena *a, int64_t n) {
    return single_block(run_true_indices, COPY_ARRAY(a, int64_t, &n, 1), 0);
}

static bool run_compact(const void *params, const Work *w) {
    const int64_t n = *(const int64_t *)params, *x = w->data[0];
    int64_t *list = w->data[1], count = 0;
    for (int64_t i = 0; i < n; i++) list[count] = x[i], count += x[i] >= 0;
    end_list(list, count, n, w->data[2]);
    return true;
}

Job compact_job(Arena *a, int64_t n) {
    return single_block(run_compact, COPY_ARRAY(a, int64_t, &n, 1), 0);
}

/* ---- Unique */

typedef struct {
    Lines lines;
    bool sorted;
} Unique;

static int compare_items(const Lines *l, const void *data, int64_t a, int64_t b) {
    for (int64_t i = 0; i < l->outer * l->inner; i++) {
        int64_t start = i / l->inner * l->length * l->inner + i % l->inner;
        uint64_t x = element_order(l->dtype, data, start + a * l->inner);
        uint64_t y = element_order(l->dtype, data, start + b * l->inner);
        if (x != y) return x < y ? -1 : 1;
    }
    return 0;
}

/* A stable merge sort of the indices. Returns whichever of the two lists has the result. */
static int64_t *sort_items(const Lines *l, const void *data, int64_t *from, int64_t *to) {
    const int64_t n = l->length;
    for (int64_t i = 0; i < n; i++) from[i] = i;
    for (int64_t width = 1; width < n; width *= 2) {
        for (int64_t start = 0; start < n; start += 2 * width) {
            int64_t middle = min_i64(start + width, n), end = min_i64(middle + width, n);
            for (int64_t k = start, i = start, j = middle; k < end; k++) {
                bool left =
                    j == end || (i < middle && compare_items(l, data, from[i], from[j]) <= 0);
                to[k] = from[left ? i++ : j++];
            }
        }
        int64_t *merged = to;
        to = from, from = merged;
    }
    return from;
}

static bool run_unique(const void *params, const Work *w) {
    const Unique *u = params;
    const int64_t n = u->lines.length;
    int64_t *firsts = w->data[1], *groups = w->data[2], *sizes = w->data[3], count = 0;
    int64_t *one = w->scratch, *other = one + n;
    const int64_t *order = sort_items(&u->lines, w->data[0], one, other);
    int64_t *leader = order == one ? other : one; /* By index: the first with the same item. */
    for (int64_t k = 0; k < n; k++) {
        bool repeats = k > 0 && compare_items(&u->lines, w->data[0], order[k - 1], order[k]) == 0;
        leader[order[k]] = repeats ? leader[order[k - 1]] : order[k];
        sizes[k] = 0;
    }
    /* In either order, a leader comes before those that repeat it. */
    for (int64_t k = 0; k < n; k++) {
        int64_t i = u->sorted ? order[k] : k;
        if (leader[i] == i) firsts[count] = i, groups[i] = count++;
        groups[i] = groups[leader[i]];
        sizes[groups[i]]++;
    }
    end_list(firsts, count, n, w->data[4]);
    return true;
}

Job unique_job(Arena *a, Lines lines, bool sorted) {
    const Unique u = {.lines = lines, .sorted = sorted};
    return single_block(run_unique, COPY_ARRAY(a, Unique, &u, 1),
                        (size_t)(2 * lines.length + 1) * sizeof(int64_t));
}

/* ---- Non-maximum suppression */

typedef struct {
    float low[2], high[2];
} Box;

/* Kept boxes are sorted into bands by their middles along the first axis, so that a box is compared
 * with those near it alone. They lie in groups, for vector comparisons. */
enum { GROUP = 16, KEPT_PER_BAND = 24, MAX_BANDS = 256 };

typedef struct BoxGroup {
    float low[2][GROUP], high[2][GROUP];
    struct BoxGroup *older;
} BoxGroup;

typedef struct {
    int n;
    float least, per_unit;                 /* From a middle to its band. */
    float low[MAX_BANDS], high[MAX_BANDS]; /* What each band's boxes cover. */
    int32_t counts[MAX_BANDS];
    BoxGroup *newest[MAX_BANDS];
    BoxGroup *spare;
} Bands;

typedef struct {
    float score;
    int32_t index;
} Candidate;

static Box read_box(const float *v, bool centred) {
    Box box;
    for (int i = 0; i < 2; i++) {
        box.low[i] = centred ? v[i] - v[i + 2] / 2 : fminf(v[i], v[i + 2]);
        box.high[i] = centred ? v[i] + v[i + 2] / 2 : fmaxf(v[i], v[i + 2]);
    }
    return box;
}

static inline float lesser(float x, float y) { return x < y ? x : y; }
static inline float greater(float x, float y) { return x > y ? x : y; }

/* Whether the area that `box` shares with any of the group, over the area that the two cover, is
 * above `most`. Unused places hold empty boxes. */
static bool overlaps_any(const BoxGroup *g, Box box, float most) {
    const float area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
    int found = 0;
    for (int k = 0; k < GROUP; k++) {
        float height = lesser(g->high[0][k], box.high[0]) - greater(g->low[0][k], box.low[0]);
        float width = lesser(g->high[1][k], box.high[1]) - greater(g->low[1][k], box.low[1]);
        float other = (g->high[0][k] - g->low[0][k]) * (g->high[1][k] - g->low[1][k]);
        float shared = height * width;
        found |= (height > 0) & (width > 0) & (shared / (other + area - shared) > most);
    }
    return found;
}

static float middle_of(Box box) { return box.low[0] / 2 + box.high[0] / 2; }

static int count_bands(int64_t most_kept) {
    return (int)min_i64(most_kept / KEPT_PER_BAND + 1, MAX_BANDS);
}

static void open_bands(Bands *b, const Suppression *s, const float *boxes, const Candidate *all,
                       int64_t n) {
    b->n = count_bands(min_i64(s->most_kept, n));
    float least = INFINITY, most = -INFINITY;
    for (int64_t i = 0; b->n > 1 && i < n; i++) {
        const float middle = middle_of(read_box(boxes + 4 * (int64_t)all[i].index, s->centred));
        if (isfinite(middle)) least = lesser(middle, least), most = greater(middle, most);
    }
    b->least = least;
    b->per_unit = most > least ? (float)b->n / (most - least) : 0;
    for (int i = 0; i < b->n; i++)
        b->low[i] = INFINITY, b->high[i] = -INFINITY, b->counts[i] = 0, b->newest[i] = NULL;
}

static bool is_suppressed(const Bands *b, Box box, float most) {
    for (int i = 0; i < b->n; i++) {
        if (!((b->low[i] < box.high[0]) & (box.low[0] < b->high[i]))) continue;
        for (const BoxGroup *g = b->newest[i]; g; g = g->older)
            if (overlaps_any(g, box, most)) return true;
    }
    return false;
}

static void keep(Bands *b, Box box) {
    const float place = (middle_of(box) - b->least) * b->per_unit;
    const int band = place > 0 ? (int)lesser(place, (float)(b->n - 1)) : 0;
    const int k = b->counts[band]++ % GROUP;
    if (k == 0) {
        *b->spare = (BoxGroup){.older = b->newest[band]};
        b->newest[band] = b->spare++;
    }
    for (int i = 0; i < 2; i++)
        b->newest[band]->low[i][k] = box.low[i], b->newest[band]->high[i][k] = box.high[i];
    b->low[band] = lesser(box.low[0], b->low[band]);
    b->high[band] = greater(box.high[0], b->high[band]);
}

static int64_t count_groups(const Suppression *s) {
    return s->most_kept / GROUP + count_bands(s->most_kept);
}

static bool is_better(Candidate a, Candidate b) {
    return a.score > b.score || (a.score == b.score && a.index < b.index);
}

static void sift_down(Candidate *heap, int64_t n, int64_t at) {
    const Candidate moved = heap[at];
    for (int64_t child; (child = 2 * at + 1) < n; at = child) {
        if (child + 1 < n) child += is_better(heap[child + 1], heap[child]);
        if (!is_better(heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* A block is one class of one image. */
static bool run_suppress(const void *params, const Work *w) {
    const Suppression *s = params;
    const float *boxes = (const float *)w->data[0] + w->block / s->classes * s->boxes * 4;
    const float *scores = (const float *)w->data[1] + w->block * s->boxes;
    const float most = *(const float *)w->data[2];
    const float least = w->data[3] ? *(const float *)w->data[3] : NAN;
    if (!(most >= 0 && most <= 1))
        return job_fail(w, "iou_threshold is %g, but must be from 0 to 1", (double)most);
    int64_t *list = (int64_t *)w->data[4] + w->block * s->most_kept, n = 0, n_kept = 0;
    Bands *kept = w->scratch;
    kept->spare = (BoxGroup *)(kept + 1);
    Candidate *heap = (Candidate *)(kept->spare + count_groups(s));
    for (int32_t i = 0; i < s->boxes; i++)
        if (!isnan(scores[i]) && !(scores[i] <= least)) heap[n++] = (Candidate){scores[i], i};
    open_bands(kept, s, boxes, heap, n);
    for (int64_t i = n / 2 - 1; i >= 0; i--) sift_down(heap, n, i);
    while (n && n_kept < s->most_kept) {
        const int64_t index = heap[0].index;
        heap[0] = heap[--n];
        sift_down(heap, n, 0);
        const Box box = read_box(boxes + 4 * index, s->centred);
        if (is_suppressed(kept, box, most)) continue;
        keep(kept, box);
        list[n_kept++] = w->block * s->boxes + index;
    }
    for (int64_t i = n_kept; i < s->most_kept; i++) list[i] = -1;
    return true;
}

Job suppress_job(Arena *a, Suppression s) {
    return (Job){.run = run_suppress,
                 .params = COPY_ARRAY(a, Suppression, &s, 1),
                 .n_blocks = s.images * s.classes,
                 .scratch_bytes = sizeof(Bands) + (size_t)count_groups(&s) * sizeof(BoxGroup) +
                                  (size_t)s.boxes * sizeof(Candidate)};
}
