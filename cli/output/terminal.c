#include "cli/output/terminal.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include "base/files/descriptor.h"
#include "base/text.h"
#include "launcher/process/startup.h"

/* In a rank's environment: "status", or "all" if the results go to a terminal too. */
#define RELAY_VARIABLE "MESHC_RELAY"
#define CLEAR_LINE "\r\033[K"

/* A relayed record is one line: the mark, one of these kinds, and its text. */
enum { RECORD_MARK = 0x1e, STATUS_RECORD = 's', LINE_RECORD = 'l', PART_RECORD = 'p' };

enum { DEFAULT_COLUMNS = 80, MAX_COLUMNS = 200, MAX_RECORD_BYTES = 1000 };

static struct {
    pthread_mutex_t lock;
    bool owned, relayed;
    bool shown;    /* The status. */
    bool mid_line; /* Other text stands on the cursor's line, so the status must wait. */
} terminal = {PTHREAD_MUTEX_INITIALIZER};

/* One write, so that nothing comes between its parts. */
static bool send_record(char kind, const char *text, size_t length) {
    char record[MAX_RECORD_BYTES + 3] = {RECORD_MARK, kind};
    memcpy(record + 2, text, length);
    record[length + 2] = '\n';
    return write_all(STDERR_FILENO, record, length + 3);
}

static ssize_t send_results(void *unused, const char *text, size_t length) {
    (void)unused;
    for (size_t done = 0; done < length;) {
        size_t part = (size_t)min_i64((int64_t)(length - done), MAX_RECORD_BYTES);
        const char *end = memchr(text + done, '\n', part);
        if (end) part = (size_t)(end - text) - done;
        if (!send_record(end ? LINE_RECORD : PART_RECORD, text + done, part)) return 0;
        done += part + (end != NULL);
    }
    return (ssize_t)length;
}

static void clear_status(void) {
    if (terminal.shown) write_all(STDERR_FILENO, CLEAR_LINE, strlen(CLEAR_LINE));
    terminal.shown = false;
}

static ssize_t write_past_status(void *descriptor, const char *text, size_t length) {
    pthread_mutex_lock(&terminal.lock);
    clear_status();
    bool written = write_all(*(const int *)descriptor, text, length);
    if (length) terminal.mid_line = text[length - 1] != '\n';
    pthread_mutex_unlock(&terminal.lock);
    return written ? (ssize_t)length : 0;
}

static void replace_stream(FILE **stream, cookie_write_function_t *writer, int *fd, int buffering) {
    FILE *replacement = fopencookie(fd, "w", (cookie_io_functions_t){.write = writer});
    if (!replacement) return;
    setvbuf(replacement, NULL, buffering, 0);
    *stream = replacement;
}

bool terminal_open(void) {
    static int out = STDOUT_FILENO, err = STDERR_FILENO;
    const char *relay = getenv(RELAY_VARIABLE), *kind = getenv("TERM");
    Task task = launcher_task();
    if (task.rank != 0) return false;
    terminal.relayed = task.size && relay;
    terminal.owned = !terminal.relayed && isatty(err) && !(kind && same_text(kind, "dumb"));
    if (terminal.relayed && same_text(relay, "all"))
        replace_stream(&stdout, send_results, NULL, _IOLBF);
    if (terminal.owned) replace_stream(&stderr, write_past_status, &err, _IONBF);
    if (terminal.owned && isatty(out)) replace_stream(&stdout, write_past_status, &out, _IOLBF);
    return terminal.owned || terminal.relayed;
}

/* The last column stays free, since some terminals wrap as soon as it is written. */
static size_t fitting_length(const char *text, size_t length) {
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    size_t width = (size_t)min_i64(size.ws_col ? size.ws_col : DEFAULT_COLUMNS, MAX_COLUMNS) - 1;
    if (length <= width) return length;
    const char *comma = memrchr(text, ',', width + 1);
    return comma ? (size_t)(comma - text) : width;
}

static bool in_background(void) {
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    return foreground > 0 && foreground != getpgrp();
}

static void draw_status(const char *text, size_t length) {
    pthread_mutex_lock(&terminal.lock);
    if (!length) {
        clear_status();
    } else if (!terminal.mid_line && !in_background()) {
        char line[MAX_COLUMNS + sizeof CLEAR_LINE];
        int n = sprintf(line, CLEAR_LINE "%.*s", (int)fitting_length(text, length), text);
        terminal.shown = write_all(STDERR_FILENO, line, (size_t)n);
    }
    pthread_mutex_unlock(&terminal.lock);
}

void terminal_status(const char *text) {
    size_t length = strnlen(text, MAX_COLUMNS);
    if (terminal.relayed) send_record(STATUS_RECORD, text, length);
    if (terminal.owned) draw_status(text, length);
}

void terminal_expect_relay(void) {
    if (terminal.owned)
        setenv(RELAY_VARIABLE, isatty(STDOUT_FILENO) ? "all" : "status", true);
    else
        unsetenv(RELAY_VARIABLE);
}

/* A record need not start its line, since mpirun can be told to put a tag before each. */
static void relay_line(const char *line, size_t length) {
    const char *mark = terminal.owned ? memchr(line, RECORD_MARK, length) : NULL;
    size_t rest = mark ? length - (size_t)(mark - line) : 0;
    if (rest < 3) {
        fwrite(line, 1, length, stderr);
    } else if (mark[1] == STATUS_RECORD) {
        draw_status(mark + 2, rest - 3);
    } else {
        if (!terminal.mid_line) fwrite(line, 1, length - rest, stdout);
        fwrite(mark + 2, 1, rest - (mark[1] == LINE_RECORD ? 2 : 3), stdout);
        fflush(stdout);
    }
}

void terminal_relay(const char *text, size_t length) {
    for (size_t line; length; text += line, length -= line) {
        const char *end = memchr(text, '\n', length);
        line = end ? (size_t)(end - text) + 1 : length;
        relay_line(text, line);
    }
}
