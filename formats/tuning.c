/* A configuration is one JSON object:
 *   "options"     one {"tile_sizes", "tile_interchange"} per level of loops, over (m, n, k); the
 *                 first may have "hoist_padding", for A, B and C
 *   "identifier"  "matmul", or "batch_matmul" with "b"
 *   "expert", "spec", "compile", "m", "n", "k"
 *   "gflops", "packed"  ours, and optional
 * Other keys get a notice. A results file is three parallel arrays: sizes, GFLOP/s, and
 * [expert, spec, compile]. */
#include "formats/tuning.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files/data_file.h"
#include "base/files/out_file.h"
#include "base/names.h"
#include "base/utf8.h"
#include "formats/json.h"
#include "formats/unicode.h"

static const char *const spec_names[N_SPECS] = {"mk,kn", "km,kn", "mk,nk"};
static const char *const mode_names[N_MODES] = {"static", "partially dynamic", "fully dynamic"};
static const char *const size_keys[GEMM_AXES] = {"m", "n", "k"};

const char *spec_name(GemmSpec spec) { return spec_names[spec]; }
const char *mode_name(GemmMode mode) { return mode_names[mode]; }

static bool same_letters(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, ", -_");
        b += strspn(b, ", -_");
        if (*a != *b || !*a) return *a == *b;
    }
}

static int find_name(const char *const *names, int n, const char *name) {
    while (--n >= 0 && !same_letters(names[n], name)) continue;
    return n;
}

int spec_from_name(const char *name) { return find_name(spec_names, N_SPECS, name); }
int mode_from_name(const char *name) { return find_name(mode_names, N_MODES, name); }

const char *problem_sizes_text(Arena *a, const GemmProblem *p) {
    return arena_printf(a, "%s%" PRId64 "x%" PRId64 "x%" PRId64,
                        p->batch > 1 ? arena_printf(a, "%" PRId64 "x", p->batch) : "",
                        p->sizes[GEMM_M], p->sizes[GEMM_N], p->sizes[GEMM_K]);
}

const char *problem_stem(Arena *a, const GemmProblem *p, const char *strategy) {
    Text stem = {.arena = a};
    const char *parts[] = {strategy, spec_name(p->spec), mode_name(p->mode),
                           p->packed ? "packed" : NULL};
    text_put(&stem, problem_sizes_text(a, p));
    for (int i = 0; i < COUNT_OF(parts); i++) {
        if (parts[i]) text_put(&stem, "_");
        for (const char *c = parts[i]; c && *c; c++)
            if (isalnum((unsigned char)*c)) text_append(&stem, c, 1);
    }
    return text_string(&stem);
}

Status problem_check(Ctx *cx, Loc loc, const GemmProblem *p) {
    if (problem_is_tunable(p)) return STATUS_OK;
    return REFUSE(cx, loc,
                  "each size must be from 1 to %d, and no operand may have over %d elements",
                  MAX_TUNED_SIZE, MAX_TUNED_ELEMENTS);
}

/* ---- Reading configurations */

typedef struct {
    Arena *arena;
    const char *path, *text;
    Text *unused; /* The keys that nothing reads, each once, in quotes. */
} Reader;

static void list_unused_keys(const Reader *r, json_t *object, const char *known) {
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *key = json_object_iter_key(at);
        const char *quoted = arena_printf(r->arena, "\"%s\"", key);
        if (r->unused->length < MESSAGE_BYTES && !has_word(known, key) &&
            !strstr(text_string(r->unused), quoted))
            text_printf(r->unused, "%s%s", r->unused->length ? ", " : "", quoted);
    }
}

/* Jansson keeps no places, so this looks for the key in the text: the one with that index among
 * its namesakes. Without such a key, the place is the file. */
static Loc key_loc(const Reader *r, const char *key, int index) {
    const char *quoted = arena_printf(r->arena, "\"%s\"", key), *at = strstr(r->text, quoted);
    for (; at && index > 0; index--) at = strstr(at + 1, quoted);
    if (!at) return FILE_LOC(r->path);
    Loc loc = {.file = r->path, .line = 1, .column = 1};
    for (const char *c = r->text; c < at; c++) {
        loc.line += *c == '\n';
        loc.column = *c == '\n' ? 1 : loc.column + !utf8_continues(*c);
    }
    return loc;
}

#define REFUSE_KEY(r, key, index, ...) REFUSE((r)->arena->cx, key_loc(r, key, index), __VA_ARGS__)

/* Of an optional list of numbers from 0 to `most`. Leaves what it does not reach as it is. */
static Status read_numbers(const Reader *r, const json_t *levels, int level, const char *key,
                           int64_t most, int64_t numbers[GEMM_AXES]) {
    const json_t *list = json_object_get(json_array_get(levels, (size_t)level), key);
    bool valid = !list || (json_is_array(list) && json_array_size(list) <= GEMM_AXES);
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        const json_t *number = json_array_get(list, i);
        numbers[i] = json_integer_value(number);
        valid = json_is_integer(number) && numbers[i] >= 0 && numbers[i] <= most;
    }
    if (valid) return STATUS_OK;
    return REFUSE_KEY(r, key, level, "\"%s\" must list at most 3 integers from 0 to %" PRId64, key,
                      most);
}

static Status read_level(const Reader *r, const json_t *levels, int index, GemmLevel *level) {
    int64_t order[GEMM_AXES] = {GEMM_M, GEMM_N, GEMM_K};
    if (!json_object_get(json_array_get(levels, (size_t)index), "tile_sizes"))
        return REFUSE_KEY(r, "options", 0, "each entry of \"options\" needs \"tile_sizes\"");
    *level = (GemmLevel){0};
    list_unused_keys(r, json_array_get(levels, (size_t)index),
                     index ? "tile_sizes tile_interchange"
                           : "tile_sizes tile_interchange hoist_padding");
    TRY(read_numbers(r, levels, index, "tile_sizes", MAX_TUNED_SIZE, level->sizes));
    TRY(read_numbers(r, levels, index, "tile_interchange", GEMM_K, order));
    if (order[0] == order[1] || order[1] == order[2] || order[0] == order[2])
        return REFUSE_KEY(r, "tile_interchange", index,
                          "\"tile_interchange\" must be an order of 0, 1 and 2");
    for (int i = 0; i < GEMM_AXES; i++) level->order[i] = (GemmAxis)order[i];
    return STATUS_OK;
}

static Status read_config(const Reader *r, const json_t *root, const char *expert,
                          GemmConfig *config) {
    Nearest nearest = {.typed = expert};
    GemmStrategy strategy = 0;
    for (; strategy < GEMM_STRATEGIES; strategy++) {
        if (same_text(gemm_strategy_name(strategy), expert)) break;
        nearest_offer(&nearest, gemm_strategy_name(strategy));
    }
    if (strategy == GEMM_STRATEGIES)
        return REFUSE_KEY(r, "expert", 0, "unknown expert \"%s\"%s", expert,
                          nearest_hint(r->arena, &nearest));
    *config = gemm_strategy_settings(strategy);
    const json_t *levels = json_object_get(root, "options");
    if (json_array_size(levels) != (size_t)config->n_levels)
        return REFUSE_KEY(r, "options", 0, "\"options\" must list %d level%s of tiles for %s",
                          config->n_levels, config->n_levels > 1 ? "s" : "", expert);
    for (int i = 0; i < config->n_levels; i++) TRY(read_level(r, levels, i, &config->levels[i]));
    int64_t hoist[GEMM_AXES] = {config->hoist[0], config->hoist[1]};
    TRY(read_numbers(r, levels, 0, "hoist_padding", MAX_TUNED_SIZE, hoist));
    for (int i = 0; i < 2; i++) config->hoist[i] = (int)hoist[i];
    return STATUS_OK;
}

static Status read_tuned(const Reader *r, json_t *root, TunedGemm *out) {
    const char *expert = "", *spec = spec_names[0], *mode = mode_names[0], *op = "matmul";
    json_int_t batch = 1, m = 0, n = 0, k = 0;
    int packed = false;
    *out = (TunedGemm){0};
    const struct {
        const char *key, *format;
        void *to;
    } fields[] = {{.key = "expert", .format = "{s:s}", .to = (void *)&expert},
                  {.key = "identifier", .format = "{s?s}", .to = (void *)&op},
                  {.key = "spec", .format = "{s?s}", .to = (void *)&spec},
                  {.key = "compile", .format = "{s?s}", .to = (void *)&mode},
                  {.key = "b", .format = "{s?I}", .to = &batch},
                  {.key = "m", .format = "{s:I}", .to = &m},
                  {.key = "n", .format = "{s:I}", .to = &n},
                  {.key = "k", .format = "{s:I}", .to = &k},
                  {.key = "packed", .format = "{s?b}", .to = &packed},
                  {.key = "gflops", .format = "{s?F}", .to = &out->gflops}};
    for (int i = 0; i < COUNT_OF(fields); i++) {
        json_error_t error;
        if (json_unpack_ex(root, &error, 0, fields[i].format, fields[i].key, fields[i].to))
            return REFUSE_KEY(r, fields[i].key, 0, "is not a matmul configuration: %s", error.text);
    }
    list_unused_keys(r, root, "options expert identifier spec compile b m n k packed gflops");
    if (!strstr(op, "matmul"))
        return REFUSE_KEY(r, "identifier", 0, "is for \"%s\"; only a matmul can be tuned", op);
    if (spec_from_name(spec) < 0)
        return REFUSE_KEY(r, "spec", 0, "\"spec\" must be \"mk,kn\", \"km,kn\" or \"mk,nk\"");
    if (mode_from_name(mode) < 0)
        return REFUSE_KEY(
            r, "compile", 0,
            "\"compile\" must be \"static\", \"partially dynamic\" or \"fully dynamic\"");
    out->problem = (GemmProblem){.batch = batch,
                                 .sizes = {m, n, k},
                                 .spec = (GemmSpec)spec_from_name(spec),
                                 .mode = (GemmMode)mode_from_name(mode),
                                 .packed = packed};
    const char *suspect = batch < 1 ? "b" : n < 1 ? "n" : k < 1 ? "k" : "m";
    TRY(problem_check(r->arena->cx, key_loc(r, suspect, 0), &out->problem));
    return read_config(r, root, expert, &out->config);
}

/* Leaves `out` as it is for a results file. */
static Status read_file(Arena *a, const char *path, Text *unused, GemmTuning *out) {
    DataFile *regular;
    char *data;
    size_t length;
    Arena *brief = arena_child(a);
    TRY(data_file_open(brief, path, &regular));
    TRY(read_whole_file(brief, path, MAX_TUNING_FILE_BYTES, &data, &length));
    Text text = decode_source(brief, path, data, length);
    json_error_t error;
    json_t *root = json_loadb(text.data, text.length, 0, &error);
    if (!root) return REFUSE(a->cx, ((Loc){path, error.line, error.column}), "%s", error.text);
    json_keep(brief, root);
    if (!json_is_array(root)) {
        TunedGemm tuned;
        TRY(read_tuned(&(Reader){.arena = brief, .path = path, .text = text.data, .unused = unused},
                       root, &tuned));
        PUSH(a, &out->configs, tuned);
    }
    arena_reset(brief);
    return STATUS_OK;
}

static void close_folder(void *folder) { closedir(folder); }

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

Status tuning_read(Arena *a, const char *folder, GemmTuning *out) {
    DIR *listing = opendir(folder);
    if (!listing) return REFUSE(a->cx, FILE_LOC(folder), "cannot be listed: %s", strerror(errno));
    arena_defer(a, close_folder, listing);
    StringVec paths = {0};
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.' && glob_matches("*.json", entry->d_name))
            PUSH(a, &paths, arena_printf(a, "%s/%s", folder, entry->d_name));
    if (paths.n) qsort((void *)paths.at, (size_t)paths.n, sizeof *paths.at, compare_paths);
    Text unused = {.arena = a};
    for (int i = 0; i < paths.n; i++) TRY(read_file(a, paths.at[i], &unused, out));
    if (unused.length) ctx_notice(a->cx, "%s: these keys have no effect: %s", folder, unused.data);
    if (out->configs.n) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(folder),
                  "holds no configuration; \"meshc tune --save-dir\" writes them");
}

/* ---- Writing */

/* Takes the document, which is NULL if Jansson had no memory. */
static Status write_json(Arena *a, const char *path, json_t *document) {
    json_keep(a, document);
    char *text = json_dumps(document, JSON_REAL_PRECISION(5));
    if (!text) return FAIL(a->cx, STATUS_FAILED, FILE_LOC(path), "out of memory");
    arena_defer(a, free, text);
    const char *line = arena_printf(a, "%s\n", text);
    return write_whole_file(a, path, line, strlen(line));
}

static json_t *config_json(const TunedGemm *tuned) {
    const GemmProblem *p = &tuned->problem;
    const GemmConfig *c = &tuned->config;
    json_t *levels = json_array();
    for (const GemmLevel *l = c->levels; l < c->levels + c->n_levels; l++)
        json_array_append_new(levels,
                              json_pack("{s:[iii] s:[iii]}", "tile_sizes", (int)l->sizes[0],
                                        (int)l->sizes[1], (int)l->sizes[2], "tile_interchange",
                                        l->order[0], l->order[1], l->order[2]));
    json_object_set_new(json_array_get(levels, 0), "hoist_padding",
                        json_pack("[iii]", c->hoist[0], c->hoist[1], 0));
    json_t *root = json_pack("{s:o s:s s:s s:s s:s}", "options", levels, "identifier",
                             p->batch > 1 ? "batch_matmul" : "matmul", "expert",
                             gemm_strategy_name(c->strategy), "compile", mode_name(p->mode), "spec",
                             spec_name(p->spec));
    if (p->batch > 1) json_object_set_new(root, "b", json_integer(p->batch));
    for (int i = 0; i < GEMM_AXES; i++)
        json_object_set_new(root, size_keys[i], json_integer(p->sizes[i]));
    if (p->packed) json_object_set_new(root, "packed", json_true());
    json_object_set_new(root, "gflops", json_real(tuned->gflops));
    return root;
}

static const char *config_path(Arena *a, const char *folder, const GemmProblem *p,
                               GemmStrategy strategy) {
    return arena_printf(a, "%s/%s.json", folder, problem_stem(a, p, gemm_strategy_name(strategy)));
}

Status tuning_save(Arena *a, const char *folder, const TunedGemm *tuned, bool replace) {
    const GemmProblem *p = &tuned->problem;
    TRY(write_json(a, config_path(a, folder, p, tuned->config.strategy), config_json(tuned)));
    for (GemmStrategy other = 0; replace && other < GEMM_STRATEGIES; other++) {
        const char *path = config_path(a, folder, p, other);
        if (other == tuned->config.strategy || access(path, F_OK) != 0) continue;
        /* Only our own files have a score. Anything else of that name is the user's. */
        GemmTuning old = {0};
        if (read_file(a, path, &(Text){.arena = a}, &old) == STATUS_OK && old.configs.n &&
            old.configs.at[0].gflops > 0)
            unlink(path);
        a->cx->message[0] = '\0';
    }
    return STATUS_OK;
}

Status tuning_save_results(Arena *a, const char *folder, const GemmTuning *t, bool replayed) {
    json_t *sizes = json_array(), *speeds = json_array(), *winners = json_array();
    for (int i = 0; i < t->configs.n; i++) {
        const TunedGemm *tuned = &t->configs.at[i];
        const GemmProblem *p = &tuned->problem;
        json_t *size = json_pack("[iii]", (int)p->sizes[0], (int)p->sizes[1], (int)p->sizes[2]);
        if (p->batch > 1) json_array_insert_new(size, 0, json_integer(p->batch));
        json_array_append_new(sizes, size);
        json_array_append_new(speeds, json_real(tuned->gflops));
        json_array_append_new(winners,
                              json_pack("[sss]", gemm_strategy_name(tuned->config.strategy),
                                        spec_name(p->spec), mode_name(p->mode)));
    }
    const char *path =
        arena_printf(a, "%s/%ssandbox_matmul_results.json", folder, replayed ? "nodai_" : "");
    return write_json(a, path, json_pack("[ooo]", sizes, speeds, winners));
}
