/* The page's timeline. Time is rounded to columns, so its size does not grow with the graph. */
#include <math.h>
#include <stdlib.h>

#include "cli/page/page.h"

enum { COLUMNS = 940, LEFT = 96, RIGHT = 52, AXIS = 22 };
enum { MAX_ROWS = 64, ROOMY_ROWS = 8, COLOURS = 6, DIGIT_WIDTH = 7 };

typedef struct {
    const char *op;
    double ms;
} OpTime;

typedef struct {
    Text *page;
    Arena *arena;
    const Timeline *timeline;
    int microbatches;      /* If there are several, colours stand for them; else for kinds of op. */
    VEC(OpTime) ops;       /* The costliest first. */
    int bar, strip, pitch; /* The heights of a row's ops and transfers, and of all of it. */
} Chart;

static int costliest_first(const void *left, const void *right) {
    const OpTime *x = left, *y = right;
    return x->ms != y->ms ? (x->ms < y->ms) - (x->ms > y->ms) : strcmp(x->op, y->op);
}

static int find_op(const Chart *c, const Node *n) {
    int i = 0;
    while (i < c->ops.n && !same_text(n->op->name, c->ops.at[i].op)) i++;
    return i;
}

static void rank_ops(Chart *c) {
    for (int i = 0; i < c->timeline->rows.n; i++) {
        const TimelineRow *row = &c->timeline->rows.at[i];
        EACH_ITEM(const Interval, s, &row->ops) {
            int op = find_op(c, s->node);
            if (op == c->ops.n) PUSH(c->arena, &c->ops, (OpTime){s->node->op->name});
            c->ops.at[op].ms += s->end_ms - s->start_ms;
        }
    }
    if (c->ops.n) qsort(c->ops.at, (size_t)c->ops.n, sizeof *c->ops.at, costliest_first);
}

/* Intervals of one group are drawn as one. Group 0 is grey: the whole batch, or all rare ops. */
static int group_of(const Chart *c, const Node *n) {
    if (c->microbatches > 1) return n->microbatch;
    int op = find_op(c, n);
    return op < COLOURS ? op + 1 : 0;
}

static int colour_of(int group) { return group ? (group - 1) % COLOURS + 1 : 0; }

typedef struct {
    double filled;  /* The share of its time that intervals cover. */
    double leading; /* The length of the longest, whose group it takes. */
    int group;
} Column;

static Column *fill_columns(const Chart *c, const Interval *intervals, int n) {
    Column *columns = NEW_ARRAY(c->arena, Column, COLUMNS);
    double scale = COLUMNS / c->timeline->total_ms;
    for (int i = 0; i < n; i++) {
        double from = intervals[i].start_ms * scale, to = intervals[i].end_ms * scale;
        int group = group_of(c, intervals[i].node);
        for (int x = (int)from; x < to && x < COLUMNS; x++) {
            double share = fmin(to, x + 1) - fmax(from, x);
            columns[x].filled += share;
            if (share > columns[x].leading) columns[x].leading = share, columns[x].group = group;
        }
    }
    return columns;
}

static void add_box(Text *path, int x, int width, int y, int height) {
    text_printf(path, "M%d %dh%dv%dh-%dz", LEFT + x, y, width, height, width);
}

static void put_path(const Chart *c, const char *class, const Text *path) {
    if (path->length) text_printf(c->page, "<path class=\"%s\" d=\"%s\"/>", class, path->data);
}

typedef struct {
    int x, width;
} Run;

/* A micro-batch has its number on its widest run, if that has room. */
static void put_numbers(const Chart *c, const Run *widest, int y) {
    for (int number = 1; number <= c->microbatches; number++) {
        Run run = widest[number];
        if (run.width >= 2 + DIGIT_WIDTH * (1 + (int)log10(number)))
            text_printf(c->page, "<text class=\"on\" x=\"%d\" y=\"%d\">%d</text>",
                        LEFT + run.x + run.width / 2, y + c->bar / 2 + 4, number);
    }
}

/* A column counts as busy if at least half of it is. */
static void put_ops(const Chart *c, const TimelineRow *row, int y) {
    const Column *columns = fill_columns(c, row->ops.at, row->ops.n);
    Run *widest = NEW_ARRAY(c->arena, Run, max_i64(c->microbatches, COLOURS) + 1); /* By group. */
    Text paths[COLOURS + 1];
    for (int i = 0; i <= COLOURS; i++) paths[i] = (Text){.arena = c->arena};
    for (int x = 0, end; x < COLUMNS; x = end) {
        int group = columns[x].group;
        end = x + 1;
        if (columns[x].filled < 0.5) continue;
        while (end < COLUMNS && columns[end].filled >= 0.5 && columns[end].group == group) end++;
        add_box(&paths[colour_of(group)], x, end - x, y, c->bar);
        if (end - x > widest[group].width) widest[group] = (Run){x, end - x};
    }
    for (int i = 0; i <= COLOURS; i++) put_path(c, arena_printf(c->arena, "c%d", i), &paths[i]);
    if (c->microbatches > 1 && c->bar > 12) put_numbers(c, widest, y);
}

static int weight_of(const Column *column) {
    return (column->filled > 0) + (column->filled >= 0.5);
}

/* A very short transfer is still drawn, but faintly. */
static void put_transfers(const Chart *c, const TimelineRow *row, int y) {
    const Column *columns = fill_columns(c, row->transfers.at, row->transfers.n);
    Text paths[] = {{.arena = c->arena}, {.arena = c->arena}};
    for (int x = 0, end; x < COLUMNS; x = end) {
        int weight = weight_of(&columns[x]);
        for (end = x + 1; end < COLUMNS && weight_of(&columns[end]) == weight;) end++;
        if (weight) add_box(&paths[weight - 1], x, end - x, y, c->strip);
    }
    put_path(c, "wire faint", &paths[0]);
    put_path(c, "wire", &paths[1]);
}

static void put_row(const Chart *c, const TimelineRow *row, int y) {
    Arena *a = c->arena;
    int baseline = y + c->bar / 2 + 4;
    text_printf(c->page, "<g class=\"lane\"><title>%s: %s of computing, %d transfers</title>",
                html_name(a, row->mesh->name, LONG_NAME), duration_text(a, row->busy_ms),
                row->transfers.n);
    text_printf(c->page, "<rect class=\"idle\" x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\"/>",
                LEFT, y, COLUMNS, c->bar);
    put_ops(c, row, y);
    put_transfers(c, row, y + c->bar + 1);
    text_printf(c->page,
                "<text class=\"end name\" x=\"%d\" y=\"%d\">%s</text>"
                "<text class=\"end\" x=\"%d\" y=\"%d\">%.0f%%</text></g>\n",
                LEFT - 10, baseline, html_name(a, row->mesh->name, 11), LEFT + COLUMNS + RIGHT - 2,
                baseline, 100 * row->busy_ms / c->timeline->total_ms);
}

static void put_axis(const Chart *c, int height) {
    double total = c->timeline->total_ms, step = round_step(total / 10);
    for (int i = 0; i * step <= total; i++) {
        int x = LEFT + (int)lround(i * step / total * COLUMNS);
        text_printf(c->page, "<path class=\"grid\" d=\"M%d %dV%d\"/>", x, AXIS - 6, height);
        if (x < LEFT + COLUMNS - 12)
            text_printf(c->page, "<text class=\"mid\" x=\"%d\" y=\"11\">%s</text>", x,
                        i ? duration_text(c->arena, i * step) : "0");
    }
    text_printf(c->page, "<text class=\"end\" x=\"%d\" y=\"11\">busy</text>\n",
                LEFT + COLUMNS + RIGHT - 2);
}

/* The costliest kinds of op, with their shares of all computing. */
static void put_op_shares(const Chart *c, bool coloured) {
    double all = 0, rest = 0;
    for (int i = 0; i < c->ops.n; i++) all += c->ops.at[i].ms;
    for (int i = COLOURS; i < c->ops.n; i++) rest += c->ops.at[i].ms;
    for (int i = 0; i < min_i64(c->ops.n, COLOURS + 1); i++) {
        OpTime op = i < COLOURS ? c->ops.at[i] : (OpTime){"other ops", rest};
        if (op.ms < all / 2000) continue;
        text_put(c->page, "<span>");
        if (coloured) text_printf(c->page, "<i class=\"c%d\"></i>", (i + 1) % (COLOURS + 1));
        text_printf(c->page, "%s %.1f%%</span>", op.op, 100 * op.ms / all);
    }
}

static void put_legend(const Chart *c) {
    text_put(c->page, "<p class=\"legend\">");
    if (c->microbatches > 1) {
        text_put(c->page, "<span>");
        for (int i = 1; i <= min_i64(c->microbatches, COLOURS); i++)
            text_printf(c->page, "<i class=\"c%d\"></i>", i);
        text_printf(c->page,
                    "micro-batches 1 to %d</span><span><i class=\"c0\"></i>the whole batch</span>",
                    c->microbatches);
    } else {
        put_op_shares(c, true);
    }
    if (c->timeline->model.assignment.n > 1)
        text_put(c->page, "<span><i class=\"idle\"></i>waiting</span>"
                          "<span><i class=\"wire\"></i>transfers</span>");
    text_put(c->page, "</p>\n");
}

void put_timeline(Text *page, const Timeline *t, int microbatches) {
    text_put(page, "<section id=\"timeline\"><h2>Predicted timeline</h2>\n");
    if (!(t->total_ms > 0) || !t->rows.n) {
        text_put(page, "<p class=\"note\">A run has nothing to compute.</p></section>\n");
        return;
    }
    int n = (int)min_i64(t->rows.n, MAX_ROWS);
    Chart c = {.page = page,
               .arena = page->arena,
               .timeline = t,
               .microbatches = microbatches,
               .bar = 26,
               .strip = 5,
               .pitch = 40};
    if (n > ROOMY_ROWS) c.bar = 14, c.strip = 3, c.pitch = 21;
    if (n > 2 * ROOMY_ROWS) c.bar = 9, c.strip = 2, c.pitch = 14;
    rank_ops(&c);
    put_legend(&c);
    int height = AXIS + n * c.pitch;
    text_printf(page,
                "<div class=\"wide\"><svg viewBox=\"0 0 %d %d\" role=\"img\" "
                "aria-label=\"When each mesh computes\">\n",
                LEFT + COLUMNS + RIGHT, height);
    put_axis(&c, height - 2);
    for (int i = 0; i < n; i++)
        put_row(&c, &t->rows.at[n > 1 ? i * (t->rows.n - 1) / (n - 1) : 0], AXIS + i * c.pitch);
    text_put(page, "</svg></div>\n");
    if (microbatches > 1) {
        text_put(page, "<p class=\"legend note\"><span>Of all computing:</span>");
        put_op_shares(&c, false);
        text_put(page, "</p>");
    }
    if (n < t->rows.n)
        text_printf(page, "<p class=\"note\">%d of the %d meshes, evenly spaced.</p>", n,
                    t->rows.n);
    text_put(page, "</section>\n");
}
