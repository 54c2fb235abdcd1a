/* The page's table of tensors, each with a picture of its tiles. */
#include <math.h>

#include "cli/page/page.h"

enum { MAX_WEIGHT_ROWS = 24, MAX_ACTIVATION_ROWS = 12, MAX_LISTED_NAMES = 100 };
enum { WIDTH = 72, HEIGHT = 36, SHORTEST_SIDE = 16, MAX_CUTS = 16 };

/* A tensor is large if it has at least this share of the bytes of the largest. */
static const double LARGE_SHARE = 1.0 / 256;

static bool splits_axis(const TensorGroup *t, int dim, int axis) {
    const Split *s = &t->layout->splits[dim];
    return s->kind == SPLIT_AXIS && s->axis == axis && t->layout->mesh->dims[dim].size > 1;
}

/* The two axes that the picture shows: split ones first, then the last that are longer than 1. */
static void choose_axes(const TensorGroup *t, int axes[2]) {
    int n = 0;
    axes[0] = axes[1] = -1;
    for (int wanted = 1; wanted >= 0; wanted--)
        for (int axis = t->type->rank - 1; axis >= 0 && n < 2; axis--) {
            bool split = false;
            for (int d = 0; d < t->layout->mesh->n_dims; d++) split |= splits_axis(t, d, axis);
            if (split == wanted && (split || t->type->dims[axis] > 1)) axes[1 - n++] = axis;
        }
    int rows = axes[0];
    if (rows > axes[1]) axes[0] = axes[1], axes[1] = rows;
}

/* Indices along an axis that the same devices hold, as shares of its length. */
typedef struct {
    double start, end;
    bool first; /* The mesh's first device is among them. */
} Stretch;

typedef VEC(Stretch) Stretches;

static int64_t stretch_end(const TensorGroup *t, int axis, int64_t index, bool *first) {
    int64_t size = t->type->dims[axis], end = size;
    for (int d = 0; d < t->layout->mesh->n_dims; d++) {
        if (!splits_axis(t, d, axis)) continue;
        const Split *s = &t->layout->splits[d];
        const MeshDim *dim = &t->layout->mesh->dims[d];
        const int64_t period = size / s->outer, units = period / s->inner;
        const int part = part_with_unit(dim, units, index % period / s->inner);
        end = min_i64(end, index - index % period + dealt_units(dim, units, part).end * s->inner);
        *first &= part == 0;
    }
    return end;
}

/* Where there are too many to draw, the last one falls short of the end. */
static Stretches list_stretches(Arena *a, const TensorGroup *t, int axis) {
    Stretches list = {0};
    int64_t size = axis < 0 ? 1 : t->type->dims[axis];
    for (int64_t index = 0, end; index < size && list.n < MAX_CUTS; index = end) {
        bool first = true;
        end = axis < 0 ? size : stretch_end(t, axis, index, &first);
        PUSH(a, &list, (Stretch){(double)index / (double)size, (double)end / (double)size, first});
    }
    return list;
}

/* Too many cuts to draw are shown as dense lines. */
static void put_cuts(Text *page, Stretches list, bool across, double length, double breadth) {
    bool dense = list.at[list.n - 1].end < 1;
    for (int i = 1; i < (dense ? (int)ceil(length / 3) : list.n); i++)
        text_printf(page, across ? "M0 %.1fh%.0f" : "M%.1f 0v%.0f",
                    dense ? 3.0 * i : list.at[i].start * length, breadth);
}

static void put_picture(Text *page, const TensorGroup *t) {
    int axes[2];
    choose_axes(t, axes);
    double ratio =
        (double)(axes[0] < 0 ? 1 : t->type->dims[axes[0]]) / (double)t->type->dims[axes[1]];
    /* Only a hint of the proportions, which are often extreme. */
    double aspect = pow(ratio, 0.4);
    double height = round(fmax(SHORTEST_SIDE, fmin(HEIGHT, WIDTH * aspect)));
    double width = round(fmax(SHORTEST_SIDE, fmin(WIDTH, HEIGHT / aspect)));
    Stretches rows = list_stretches(page->arena, t, axes[0]);
    Stretches columns = list_stretches(page->arena, t, axes[1]);
    text_printf(page, "<svg viewBox=\"0 %.0f %d %d\" aria-hidden=\"true\">",
                (height - HEIGHT) / 2 - 6, WIDTH + 8, HEIGHT + 10);
    for (int layer = layout_has_partial(t->layout) ? 2 : 0; layer >= 0; layer--)
        text_printf(page,
                    "<rect class=\"rest%s\" x=\"%d\" y=\"%d\" width=\"%.0f\" height=\"%.0f\"/>",
                    layer ? " term" : "", 3 * layer, -3 * layer, width, height);
    text_put(page, "<path class=\"c1\" d=\"");
    EACH_ITEM(const Stretch, r, &rows)
        for (const Stretch *c = columns.at; r->first && c < columns.at + columns.n; c++)
            if (c->first)
                text_printf(page, "M%.1f %.1fh%.1fv%.1fH%.1fz", c->start * width, r->start * height,
                            fmax((c->end - c->start) * width, 2.5),
                            fmax((r->end - r->start) * height, 2.5), c->start * width);
    text_put(page, "\"/><path class=\"gap\" d=\"");
    put_cuts(page, rows, true, height, width);
    put_cuts(page, columns, false, width, height);
    text_put(page, "\"/></svg>");
}

/* A line for each mesh dimension, such as "axis 1 over tensor=4". */
static void put_layout(Text *page, const TensorGroup *t) {
    static const char *const partial_names[N_COMBINERS] = {"partial sums", "partial products",
                                                           "partial maxima", "partial minima"};
    const Mesh *mesh = t->layout->mesh;
    int n_said = 0;
    for (int d = 0; d < mesh->n_dims; d++) {
        const Split *s = &t->layout->splits[d];
        if (mesh->dims[d].size == 1) continue;
        const char *how = s->kind == SPLIT_AXIS      ? arena_printf(page->arena, "axis %d", s->axis)
                          : s->kind == SPLIT_PARTIAL ? partial_names[s->combiner]
                                                     : "copied";
        text_printf(page, "%s%s over %s=%d", n_said++ ? "<br>" : "", how,
                    html_name(page->arena, mesh->dims[d].name, SHORT_NAME), mesh->dims[d].size);
    }
    if (!n_said) text_put(page, "on one rank");
}

static void put_names(Text *page, const TensorGroup *t) {
    Arena *a = page->arena;
    const char *first = html_name(a, t->names.at[0], LONG_NAME);
    if (t->names.n == 1) {
        text_put(page, first);
        return;
    }
    text_printf(page, "<details><summary>%s <b>+%d</b></summary><ul>", first, t->names.n - 1);
    for (int i = 1; i < min_i64(t->names.n, MAX_LISTED_NAMES); i++)
        text_printf(page, "<li>%s</li>", html_name(a, t->names.at[i], LONG_NAME));
    if (t->names.n > MAX_LISTED_NAMES)
        text_printf(page, "<li>and %d more</li>", t->names.n - MAX_LISTED_NAMES);
    text_put(page, "</ul></details>");
}

static void put_row(Text *page, const TensorGroup *t) {
    Arena *a = page->arena;
    Tile tile = layout_tile(t->layout, t->type, t->layout->mesh->fullest);
    text_put(page, "<tr><td class=\"names\">");
    put_names(page, t);
    text_printf(page, "<td class=\"type\">%s<td class=\"n\">%s%s<td class=\"tiles\">",
                type_text(a, t->type), t->names.n > 1 ? arena_printf(a, "%d × ", t->names.n) : "",
                bytes_text(a, (double)type_bytes(t->type)));
    put_picture(page, t);
    text_put(page, "<td class=\"line\">");
    put_layout(page, t);
    text_printf(page, "<td class=\"type\">%s\n",
                same_shape(&tile.type, t->type) ? "whole" : strchr(type_text(a, &tile.type), '['));
}

static void put_rows(Text *page, const char *heading, TensorGroupVec list, int most) {
    if (!list.n) return;
    text_printf(page, "<tr><th><b>%s</b><th>Type<th class=\"n\">Size<th><th>Layout<th>Tile\n",
                heading);
    double large = LARGE_SHARE * (double)type_bytes(list.at[0].type), other_bytes = 0;
    int n_others = 0;
    for (int i = 0; i < list.n; i++) {
        const TensorGroup *t = &list.at[i];
        if (i < most && (double)type_bytes(t->type) >= large)
            put_row(page, t);
        else
            n_others += t->names.n, other_bytes += (double)t->bytes;
    }
    if (n_others)
        text_printf(page, "<tr><td class=\"note\" colspan=\"6\">And %d more, with %s in all.\n",
                    n_others, bytes_text(page->arena, other_bytes));
}

void put_tensor_groups(Text *page, const TensorGroups *t, int microbatches) {
    if (!t->weights.n && !t->activations.n) return;
    text_put(page, "<section id=\"tilings\"><h2>How the large tensors are tiled</h2>\n"
                   "<p class=\"legend\"><span><i class=\"c1\"></i>the tile of a mesh's first rank, "
                   "which is the largest</span><span><i class=\"rest\"></i>those of the others"
                   "</span></p>\n<div class=\"wide\"><table>\n");
    put_rows(page, "Weights, as stored", t->weights, MAX_WEIGHT_ROWS);
    put_rows(page, microbatches > 1 ? "Results of ops, for one micro-batch" : "Results of ops",
             t->activations, MAX_ACTIVATION_ROWS);
    text_put(page, "</table></div></section>\n");
}
