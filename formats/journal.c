#include "formats/journal.h"

#include "base/text.h"

#define SIGNATURE "meshc journal "

enum { MAX_HEADER_BYTES = 1 << 20 };

static Status refuse_damaged(Ctx *cx, const char *path) {
    return REFUSE(cx, FILE_LOC(path), "is damaged; use --restart to start again");
}

Status journal_open(Arena *a, const char *path, Journal *out) {
    *out = (Journal){0};
    TRY(data_file_open(a, path, &out->file));
    int64_t bytes = min_i64(out->file->size, MAX_HEADER_BYTES);
    char *text = NEW_ARRAY(a, char, bytes + 1), *rest = text;
    TRY(data_file_read(out->file, 0, bytes, text));
    const char *first = strsep(&rest, "\n");
    if (!rest || strncmp(first, SIGNATURE, strlen(SIGNATURE)) != 0)
        return refuse_damaged(a->cx, path);
    out->version = same_text(first, SIGNATURE "1")   ? JOURNAL_WHOLE
                   : same_text(first, SIGNATURE "2") ? JOURNAL_TILED
                                                     : 0;
    if (!out->version)
        return REFUSE(a->cx, FILE_LOC(path),
                      "has format version %.20s, but meshc " MESHC_VERSION
                      " reads up to version 2; use a newer meshc, or use --restart to start again",
                      first + strlen(SIGNATURE));
    for (char *line = strsep(&rest, "\n"); rest && *line; line = strsep(&rest, "\n")) {
        const char *key = strsep(&line, "\t");
        if (!line) return refuse_damaged(a->cx, path);
        PUSH(a, &out->settings, ((Setting){key, line}));
    }
    if (!rest) return refuse_damaged(a->cx, path);
    out->header_bytes = rest - text;
    out->n_entries = (out->file->size - out->header_bytes) / (int64_t)sizeof(JournalEntry);
    return STATUS_OK;
}

Status journal_entry(const Journal *j, int64_t index, JournalEntry *out) {
    return data_file_read(j->file, j->header_bytes + index * (int64_t)sizeof *out, sizeof *out,
                          out);
}

const char *journal_header(Arena *a, int version, const Settings *settings) {
    Text text = {.arena = a};
    text_printf(&text, SIGNATURE "%d\n", version);
    for (int i = 0; i < settings->n; i++)
        text_printf(&text, "%s\t%s\n", settings->at[i].key, settings->at[i].value);
    text_put(&text, "\n");
    return text.data;
}

const char *setting_value(const Settings *settings, const char *key) {
    for (int i = 0; i < settings->n; i++)
        if (same_text(settings->at[i].key, key)) return settings->at[i].value;
    return NULL;
}
