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

bool next_attr_entry(const char **list, AttrEntry *entry) {
    const char *at = *list ? *list + strspn(*list, " ") : "";
    if (!*at) return false;
    size_t length = strcspn(at, ":");
    *list = at + strcspn(at, " ");
    *entry = (AttrEntry){at, length, at[length + 1], (*list)[-1] == '!'};
    return true;
}

int op_attr_kind(const OpDef *op, const char *name) {
    size_t length = strlen(name);
    AttrEntry entry;
    for (const char *list = op->attrs; next_attr_entry(&list, &entry);)
        if (entry.length == length && memcmp(entry.name, name, length) == 0) return entry.kind;
    return 0;
}
