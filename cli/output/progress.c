#include "cli/output/progress.h"

#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/text.h"
#include "cli/output/terminal.h"

enum { QUIET_MS = 400, REDRAW_MS = 100, FIELD_BYTES = 64 };

/* Work may report in the midst of other work, as when a new shape is lowered between rows. */
enum { MAX_WORKS = 4 };

typedef struct {
    char name[FIELD_BYTES]; /* Empty in a free slot. */
    double started_at, reported_at;
    int64_t first_done, done;
} Work;

static Work works[MAX_WORKS];
static const Work *shown;
static double shown_at;

/* Work that failed never reports its end, so new work takes the slot that was updated longest ago.
 */
static Work *find_work(const Progress *p, double now) {
    Work *slot = works;
    for (Work *w = works; w < works + MAX_WORKS; w++) {
        bool known = strncmp(w->name, p->work, FIELD_BYTES - 1) == 0;
        if (known && p->done >= w->done) return w;
        if (known || w->reported_at < slot->reported_at) slot = w;
        if (known) break;
    }
    *slot = (Work){.started_at = now, .first_done = p->done};
    snprintf(slot->name, sizeof slot->name, "%s", p->work);
    return slot;
}

static void format_count(char to[FIELD_BYTES], double count, const char *unit) {
    if (unit)
        snprintf(to, FIELD_BYTES, count < 100 ? "%.3g %s" : "%.0f %s", count, unit);
    else
        format_bytes(to, count);
}

static void format_duration(char to[FIELD_BYTES], double seconds) {
    double whole = ceil(seconds), minutes = floor(whole / 60);
    if (minutes < 1)
        snprintf(to, FIELD_BYTES, "%.0f s", whole);
    else if (minutes < 60)
        snprintf(to, FIELD_BYTES, "%.0f min %.0f s", minutes, fmod(whole, 60));
    else
        snprintf(to, FIELD_BYTES, "%.0f h %.0f min", floor(minutes / 60), fmod(minutes, 60));
}

/* "Training: 25%, 50 of 200 steps, 12 s left, 12.5 steps/s": a narrow terminal loses the end. */
static void draw(const Work *w, const Progress *p, double now) {
    char line[6 * FIELD_BYTES], done[FIELD_BYTES], total[FIELD_BYTES], field[FIELD_BYTES];
    bool bounded = p->total > 0;
    format_count(done, (double)p->done, p->unit);
    format_count(total, (double)p->total, p->unit);
    if (bounded && p->unit) done[strcspn(done, " ")] = '\0';
    int n = bounded ? sprintf(line, "%s: %d%%, %s of %s", w->name,
                              (int)(100 * (double)p->done / (double)p->total), done, total)
                    : sprintf(line, "%s: %s", w->name, done);
    double rate = (double)(p->done - w->first_done) / (now - w->started_at) * 1e3;
    if (rate > 0 && bounded) {
        format_duration(field, (double)(p->total - p->done) / rate);
        n += sprintf(line + n, ", %s left", field);
    }
    if (rate > 0) {
        format_count(field, rate, p->unit);
        sprintf(line + n, ", %s/s", field);
    }
    terminal_status(line);
}

void show_progress(void *user, const Progress *p) {
    (void)user;
    double now = clock_ms();
    Work *w = find_work(p, now);
    w->done = p->done;
    w->reported_at = now;
    if (p->total >= 0 && p->done >= p->total) {
        if (shown == w) terminal_status(""), shown = NULL;
        *w = (Work){0};
    } else if (now - w->started_at >= QUIET_MS && now - shown_at >= REDRAW_MS) {
        draw(w, p, now);
        shown = w;
        shown_at = now;
    }
}
