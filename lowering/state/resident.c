#include "lowering/state/resident.h"

#include "base/names.h"
#include "lowering/graph.h"
#include "lowering/state/file_tiles.h"

enum { MAX_STARS = 4 }; /* In one side of a rule. */

typedef struct {
    const char *start;
    size_t length;
} Capture;

static int count_stars(const char *glob) {
    int n = 0;
    for (; *glob; glob++) n += *glob == '*';
    return n;
}

/* Each `*` but the last takes the shortest text that it can, which never spoils a match. */
static bool capture(const char *glob, const char *name, Capture *captures) {
    size_t fixed = strcspn(glob, "*");
    if (strncmp(glob, name, fixed) != 0) return false;
    for (glob += fixed, name += fixed; *glob; glob += fixed, captures++) {
        fixed = strcspn(++glob, "*");
        size_t left = strlen(name);
        if (left < fixed) return false;
        const char *found = glob[fixed] ? memmem(name, left, glob, fixed) : name + left - fixed;
        if (!found || strncmp(found, glob, fixed) != 0) return false;
        *captures = (Capture){name, (size_t)(found - name)};
        name = found + fixed;
    }
    return !*name;
}

static const char *fill_in(Arena *a, const char *glob, const Capture *captures) {
    Text name = {.arena = a};
    for (; *glob; glob++) {
        Capture piece = *glob == '*' ? *captures++ : (Capture){glob, 1};
        text_append(&name, piece.start, piece.length);
    }
    return text_string(&name);
}

static Status add_pair(Arena *a, const Module *source, const char *rule, CarryPair pair,
                       CarryPairs *out) {
    const ValueVec args = main_body(source)->args;
    Nearest nearest = {.typed = pair.input};
    bool exists = false;
    for (int i = 0; i < args.n; i++) {
        exists |= same_text(args.at[i]->name, pair.input);
        nearest_offer(&nearest, args.at[i]->name);
    }
    if (!exists)
        return REFUSE(a->cx, FILE_LOC(source->path),
                      "--carry %s: the output \"%s\" would feed \"%s\", which is no input%s", rule,
                      pair.output, pair.input, nearest_hint(a, &nearest));
    if (carried_input(*out, pair.input))
        return REFUSE(a->cx, FILE_LOC(source->path), "--carry %s: the input \"%s\" is fed twice",
                      rule, pair.input);
    PUSH(a, out, pair);
    return STATUS_OK;
}

static Status add_rule(Arena *a, const Module *source, const char *rule, CarryPairs *out) {
    char *to = arena_strdup(a, rule), *from = strsep(&to, "=");
    if (!to || !*to || !*from || count_stars(from) != count_stars(to) ||
        count_stars(to) > MAX_STARS)
        return FAIL(a->cx, STATUS_USAGE, NO_LOC,
                    "--carry %s: give OUTPUT=INPUT, with as many * on each side and at most %d, as "
                    "in 'present.*=past_key_values.*'",
                    rule, MAX_STARS);
    const StringVec names = module_main(source)->result_names;
    Nearest nearest = {.typed = from};
    bool matched = false;
    for (int i = 0; i < names.n; i++) {
        Capture captures[MAX_STARS] = {0};
        nearest_offer(&nearest, names.at[i]);
        if (!capture(from, names.at[i], captures)) continue;
        matched = true;
        if (carried_output(*out, names.at[i])) continue; /* The first rule wins. */
        TRY(add_pair(a, source, rule, (CarryPair){fill_in(a, to, captures), names.at[i]}, out));
    }
    if (matched) return STATUS_OK;
    return REFUSE(a->cx, FILE_LOC(source->path), "--carry %s: no output matches %s%s", rule, from,
                  nearest_hint(a, &nearest));
}

Status carry_pairs_from_rules(Arena *a, const Module *source, StringVec rules, CarryPairs *out) {
    for (int i = 0; i < rules.n; i++) TRY(add_rule(a, source, rules.at[i], out));
    return STATUS_OK;
}

const CarryPair *carried_input(CarryPairs pairs, const char *name) {
    for (int i = 0; i < pairs.n; i++)
        if (same_text(pairs.at[i].input, name)) return &pairs.at[i];
    return NULL;
}

const CarryPair *carried_output(CarryPairs pairs, const char *name) {
    for (int i = 0; i < pairs.n; i++)
        if (same_text(pairs.at[i].output, name)) return &pairs.at[i];
    return NULL;
}

const TileSpec *tile_spec_find(TileSpecs specs, const char *name) {
    for (int i = 0; i < specs.n; i++)
        if (same_text(specs.at[i].name, name)) return &specs.at[i];
    return NULL;
}

Status tile_spec_layout(Arena *a, Loc loc, const TileSpec *spec, const Type *type,
                        const int *assignment, int n_ranks, Layout *out) {
    *out = (Layout){0};
    MeshDim dims[MAX_MESH_DIMS] = {{"copies", n_ranks}};
    int n_dims = 1;
    for (int i = 0; i < spec->parts.n; i++) {
        const int parts = spec->parts.at[i];
        const int axis = spec->from_end ? type->rank - spec->parts.n + i : i;
        if (parts == 1) continue;
        if (axis < 0 || axis >= type->rank)
            return REFUSE(a->cx, loc, "\"%s\" is %s, so it has no axis %d to cut", spec->name,
                          type_text(a, type), axis < 0 ? axis - type->rank : axis);
        if (n_dims == MAX_MESH_DIMS)
            return REFUSE(a->cx, loc, "\"%s\" is cut along more than %d axes", spec->name,
                          MAX_MESH_DIMS - 1);
        out->splits[n_dims] = (Split){.kind = SPLIT_AXIS, .axis = axis, .outer = 1, .inner = 1};
        dims[n_dims++] = (MeshDim){arena_printf(a, "axis%d", axis), parts};
        dims[0].size /= parts;
    }
    Text name = {.arena = a};
    text_put(&name, TILE_MESH_PREFIX);
    for (int d = 0; d < n_dims; d++) text_printf(&name, ".%s.%d", dims[d].name, dims[d].size);
    int64_t *devices = NEW_ARRAY(a, int64_t, n_ranks);
    for (int i = 0; i < n_ranks; i++) devices[assignment ? assignment[i] : i] = i;
    Mesh *mesh = NULL;
    TRY(mesh_new(a, loc, name.data, dims, n_dims, devices, n_ranks, &mesh));
    out->mesh = mesh;
    return STATUS_OK;
}

TileArguments tile_arguments(Arena *a, const Module *lowered) {
    TileArguments all = {0};
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NODE(n, &lowered->funcs.at[f]->body)
            if (NODE_IS_ANY(n, &op_tile_input, &op_tile_output) && !is_file_tile(n))
                PUSH(a, &all,
                     (TileArgument){.name = node_string(n, "name", ""),
                                    .is_output = n->n_in > 0,
                                    .value = n->out[0],
                                    .index = (int)node_int(n, "argument", 0)});
    return all;
}
