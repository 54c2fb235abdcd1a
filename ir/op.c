#include "ir/op.h"

#include <stdlib.h>
#include <string.h>

static int compare_name(const void *name, const void *op) {
    return strcmp(name, (*(const OpDef *const *)op)->name);
}

const OpDef *op_list_find(const OpList *ops, const char *name) {
    const OpDef *const *found =
        bsearch(name, ops->at, (size_t)ops->n, sizeof(const OpDef *), compare_name);
    return found ? *found : NULL;
}

int op_attr_kind(const OpDef *op, const char *name) {
    size_t length = strlen(name);
    for (const char *at = op->attrs; at && *at; at += strspn(at, " ")) {
        size_t entry = strcspn(at, ":");
        if (entry == length && memcmp(at, name, length) == 0) return at[entry + 1];
        at += strcspn(at, " ");
    }
    return 0;
}
