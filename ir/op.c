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

/* Entries are short, so plain loops beat the library's. */
bool next_attr_entry(const char **list, AttrEntry *entry) {
    const char *name = *list ? *list : "";
    while (*name == ' ') name++;
    if (!*name) return false;
    const char *colon = name;
    while (*colon != ':') colon++;
    *entry = (AttrEntry){name, (size_t)(colon - name), colon[1], colon[2] == '!'};
    *list = colon + 2 + entry->required;
    return true;
}

int op_attr_kind(const OpDef *op, const char *name) {
    AttrEntry entry;
    for (const char *list = op->attrs; next_attr_entry(&list, &entry);)
        if (*entry.name == *name && strncmp(entry.name, name, entry.length) == 0 &&
            !name[entry.length])
            return entry.kind;
    return 0;
}
