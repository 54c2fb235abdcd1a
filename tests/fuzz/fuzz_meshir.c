/* Mesh programs: what is read must print as text that reads again, and is then lowered. */
#include <stdio.h>
#include <stdlib.h>

#include "formats/meshir.h"
#include "ir/text.h"
#include "tests/fuzz/fuzz.h"

static Status open_nothing(void *user, Loc loc, const char *path, Tensor *tensor) {
    (void)loc;
    tensor->file = data_file_refer(user, path, 0);
    return STATUS_OK;
}

Status fuzz_file(Ctx *cx, const char *path) {
    Module *m = NULL, *again = NULL;
    TRY(meshir_load(cx, path, &m));
    Text text = {.arena = &cx->arena};
    ir_print(m, &(PrintOptions){.origins = true}, &text);
    const TensorOpener opener = {open_nothing, &cx->arena};
    if (ir_read(cx, m->ops, path, text.data, text.length, &opener, &again) != STATUS_OK &&
        cx->allocations_left > 0) {
        fprintf(stderr, "%s\n%s\n", text.data, cx->message);
        abort();
    }
    return m->form == FORM_SOURCE ? fuzz_compile(cx, m) : STATUS_OK;
}
