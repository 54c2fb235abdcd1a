#include "formats/size_list.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/files/data_file.h"
#include "base/utf8.h"
#include "formats/tuning.h"
#include "formats/unicode.h"

enum { MAX_LISTED_SIZES = 10000 };

static const char *skip_blanks(const char *at) { return at + strspn(at, " \t"); }

/* NULL unless a sign of multiplication comes next. */
static const char *skip_times(const char *at) {
    static const char times[] = "\xc3\x97";
    if (strncmp(at, times, strlen(times)) == 0) return skip_blanks(at + strlen(times));
    return *at == 'x' || *at == 'X' ? skip_blanks(at + 1) : NULL;
}

static Status parse_size(Ctx *cx, Loc loc, const char *line, GemmProblem *p) {
    int64_t numbers[GEMM_AXES + 1];
    int n = 0;
    const char *at = skip_blanks(line), *next = at;
    while (next && n < COUNT_OF(numbers) && isdigit((unsigned char)*(at = next))) {
        char *end = NULL;
        numbers[n++] = strtoll(at, &end, 10);
        at = skip_blanks(end);
        next = skip_times(at);
    }
    if (n < GEMM_AXES || next || (*at && *at != '#')) {
        for (loc.column = 1; line < at; line++) loc.column += !utf8_continues(*line);
        return REFUSE(cx, loc, "this is not a size; write MxNxK or BxMxNxK");
    }
    p->batch = n > GEMM_AXES ? numbers[0] : 1;
    memcpy(p->sizes, numbers + n - GEMM_AXES, sizeof p->sizes);
    return problem_check(cx, loc, p);
}

Status size_list_read(Arena *a, const char *path, const GemmProblem *like, GemmProblems *out) {
    char *data;
    size_t length;
    TRY(read_whole_file(a, path, MAX_TUNING_FILE_BYTES, &data, &length));
    Text text = decode_source(a, path, data, length);
    if (strlen(text.data) != text.length)
        return REFUSE(a->cx, FILE_LOC(path), "is not a text file");
    int n_sizes = 0;
    char *rest = arena_strdup(a, text.data);
    for (Loc loc = {path, 1}; rest; loc.line++) {
        const char *line = strsep(&rest, "\n"), first = *skip_blanks(line);
        if (!first || first == '#') continue;
        if (++n_sizes > MAX_LISTED_SIZES)
            return REFUSE(a->cx, loc, "a list may have at most %d sizes", MAX_LISTED_SIZES);
        GemmProblem p = *like;
        TRY(parse_size(a->cx, loc, line, &p));
        problems_add(a, out, &p);
    }
    if (n_sizes) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(path), "lists no size; write one MxNxK or BxMxNxK per line");
}
