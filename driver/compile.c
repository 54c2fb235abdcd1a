#include "driver/compile.h"

#include "bind/bind.h"
#include "lowering/pipeline.h"

Status compile(Ctx *cx, const Module *source, const LowerOptions *options, Compiled *out) {
    Lowering l = {cx, module_clone(cx, source), options};
    TRY(lower_to(&l, FORM_LOWERED));
    *out = (Compiled){l.module, l.strategy, l.microbatches, l.shape_inputs, l.predicted_ms};
    return check_communication(cx, l.module);
}
