#include "ops/registry.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_OPS = 1024 };

static const OpDef *sorted[MAX_OPS];
static OpList list = {sorted, 0};

static int compare_ops(const void *a, const void *b) {
    return strcmp((*(const OpDef *const *)a)->name, (*(const OpDef *const *)b)->name);
}

static void gather(void) {
    static const OpDef *const families[] = {
#define FAMILY(name) name##_ops,
#include "ops/families.def"
#undef FAMILY
    };
    for (int f = 0; f < COUNT_OF(families); f++)
        for (const OpDef *op = families[f]; op->name && list.n < MAX_OPS; op++)
            sorted[list.n++] = op;
    qsort(sorted, (size_t)list.n, sizeof(const OpDef *), compare_ops);
}

const OpList *all_ops(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, gather);
    return &list;
}
