/* The list of ops is sound, and the table that ends docs/ops.md is the one that it gives.
 * With MESHC_UPDATE_DOCS set, this writes that table instead. */
#include "unit.h"

#include <ctype.h>
#include <stdio.h>

#include "base/text.h"
#include "ops/registry.h"

#define DOC_PATH "../docs/ops.md"
#define TABLE_HEAD                                                                                 \
    "| Op | From opset | Stays split along | Attributes | Limits |\n|---|---|---|---|---|\n"

static const struct {
    const char *words, *ops;
} SPLIT_AXES[] = {
#define AXES(words, ops) {words, ops},
#include "op_axes.def"
#undef AXES
};

/* By the op's place in the list; NULL where op_axes.def has no entry. */
static const char **listed_axes(Arena *a, const OpList *ops) {
    const char **words = NEW_ARRAY(a, const char *, ops->n);
    for (int row = 0; row < COUNT_OF(SPLIT_AXES); row++)
        for (const char *at = SPLIT_AXES[row].ops; *at; at += strspn(at, " ")) {
            int length = (int)strcspn(at, " "), i = 0;
            const char *name = arena_printf(a, "%.*s", length, at);
            while (i < ops->n && !same_text(ops->at[i]->name, name)) i++;
            if (i == ops->n || words[i] || (ops->at[i]->flags & OP_ELEMENTWISE))
                fail_msg("op_axes.def: %s is unknown, repeated or elementwise", name);
            else
                words[i] = SPLIT_AXES[row].words;
            at += length;
        }
    return words;
}

static void put_attribute_names(Text *t, const char *list) {
    for (const char *at = list; at && *at; at += strspn(at, " ")) {
        text_printf(t, "%s`%.*s`", at == list ? "" : ", ", (int)strcspn(at, ":"), at);
        at += strcspn(at, " ");
    }
}

/* An op of ONNX or of ONNX Runtime, as opposed to one of ours. */
static bool is_public(const OpDef *op) {
    const char *dot = strrchr(op->name, '.');
    return isupper((unsigned char)*(dot ? dot + 1 : op->name));
}

static const char *op_table(Arena *a) {
    const OpList *ops = all_ops();
    const char **listed = listed_axes(a, ops);
    Text t = {.arena = a};
    text_put(&t, TABLE_HEAD);
    for (int i = 0; i < ops->n; i++) {
        const OpDef *op = ops->at[i];
        if (!is_public(op)) continue;
        const char *axes = op->flags & OP_ELEMENTWISE ? "All" : listed[i];
        if (!axes) fail_msg("op_axes.def does not say along which axes %s stays split", op->name);
        text_printf(&t, "| %s | %d | %s | ", op->name, (int)max_i64(op->since, OPSET_OLDEST), axes);
        put_attribute_names(&t, op->attrs);
        text_put(&t, " | ");
        if (op->limits)
            text_printf(&t, "%c%s", toupper((unsigned char)op->limits[0]), op->limits + 1);
        text_put(&t, " |\n");
    }
    return text_string(&t);
}

static char *read_doc(Arena *a) {
    Text t = {.arena = a};
    FILE *file = fopen(DOC_PATH, "r");
    assert_non_null(file);
    char chunk[4096];
    while (!feof(file) && !ferror(file))
        text_append(&t, chunk, fread(chunk, 1, sizeof chunk, file));
    assert_int_equal(fclose(file), 0);
    return arena_strdup(a, text_string(&t));
}

static void the_documented_table_is_current(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    const char *doc = read_doc(a), *old = strstr(doc, TABLE_HEAD), *table = op_table(a);
    assert_non_null(old);
    if (same_text(old, table)) return;
    if (!getenv("MESHC_UPDATE_DOCS"))
        fail_msg(
            "docs/ops.md is stale; run MESHC_UPDATE_DOCS=1 ctest --test-dir build -R op_table");
    FILE *file = fopen(DOC_PATH, "w");
    assert_non_null(file);
    assert_true(fprintf(file, "%.*s%s", (int)(old - doc), doc, table) > 0);
    assert_int_equal(fclose(file), 0);
}

static void every_op_is_defined_once_and_in_full(void **state) {
    (void)state;
    const OpList *ops = all_ops();
    for (int i = 0; i < ops->n; i++) {
        const OpDef *op = ops->at[i];
        if (i > 0 && same_text(op->name, ops->at[i - 1]->name))
            fail_msg("%s is defined twice", op->name);
        if (op->prepare && !op->infer) fail_msg("%s runs, but checks nothing", op->name);
        if (is_public(op) && !op->expand && !op->prepare)
            fail_msg("%s is neither rewritten nor run", op->name);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(the_documented_table_is_current),
        cmocka_unit_test(every_op_is_defined_once_and_in_full),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
