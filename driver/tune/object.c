/* A tuned product as an object file. Its C source is our own driver and micro-kernel, followed by
 * one function in which the schedule and the static sizes are constants. */
#include <errno.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files/out_file.h"
#include "driver/tune/trial.h"
#include "driver/tune/tune.h"
#include "formats/tuning.h"
#include "kernels/cpu.h"

static const struct {
    const char *path;
    const unsigned char *text;
} sources[] = {
#include "kernel_sources.inc" /* Made by the build. */
};

/* Appends a source, and in place of each of its #include lines that file, once. */
static void append_source(Text *t, const char *path, bool *done) {
    static const char include[] = "#include \"", once[] = "#pragma once";
    int i = 0;
    while (i < COUNT_OF(sources) && !same_text(sources[i].path, path)) i++;
    if (i == COUNT_OF(sources) || done[i]) return;
    done[i] = true;
    for (char *rest = arena_strdup(t->arena, (const char *)sources[i].text); rest;) {
        char *line = strsep(&rest, "\n");
        if (strncmp(line, include, sizeof include - 1) == 0) {
            line += sizeof include - 1;
            append_source(t, strsep(&line, "\""), done);
        } else if (!same_text(line, once)) {
            text_printf(t, "%s\n", line);
        }
    }
}

static bool is_dynamic(const GemmProblem *p, GemmAxis axis) {
    return p->mode == MODE_FULLY_DYNAMIC || (p->mode == MODE_PARTIALLY_DYNAMIC && axis != GEMM_N);
}

static void append_signature(Text *t, const char *name, const GemmProblem *p) {
    text_printf(t, "int %s(", name);
    for (GemmAxis axis = 0; axis < GEMM_AXES; axis++)
        if (is_dynamic(p, axis)) text_printf(t, "int64_t %c, ", "mnk"[axis]);
    text_put(t, "const float *a, const float *b, float *c)");
}

static const char *header_text(Arena *a, const char *name, const TunedGemm *tuned) {
    const GemmProblem *p = &tuned->problem;
    Text t = {.arena = a};
    text_printf(&t,
                "/* Made by meshc tune: %s for %s, on one thread with the %s kernel. */\n"
                "#pragma once\n\n#include <stdint.h>\n\n"
                "#ifdef __cplusplus\nextern \"C\"\n#endif\n"
                "/* c[m][n] = a * b, with a[%s] and b[%s], dense",
                gemm_strategy_name(tuned->config.strategy), problem_sizes_text(a, p),
                gemm_kernel()->name, p->spec == SPEC_KM_KN ? "k][m" : "m][k",
                p->spec == SPEC_MK_NK ? "n][k" : "k][n");
    if (p->batch > 1) text_printf(&t, ", for each of %" PRId64 " in a batch", p->batch);
    text_put(&t, ".\n * Returns 0, or -1 if there is no memory for packing. */\n");
    append_signature(&t, name, p);
    text_put(&t, ";\n");
    return text_string(&t);
}

/* From the layout alone, which holds whatever sizes the caller gives. */
static void append_schedule(Text *t, const TunedGemm *tuned) {
    GemmSpec spec = tuned->problem.spec;
    GemmShape shape = {.a_along_k = spec != SPEC_KM_KN,
                       .b_along_k = spec == SPEC_MK_NK,
                       .b_along_n = spec != SPEC_MK_NK};
    if (tuned->problem.mode == MODE_STATIC) {
        Gemm g = problem_gemm(&tuned->problem);
        shape = gemm_shape(&g);
    }
    GemmSchedule s = gemm_schedule(gemm_kernel(), &tuned->config, &shape);
    text_printf(t, "    static const GemmSchedule schedule = {.n_loops = %d, .loops = {",
                s.n_loops);
    for (int i = 0; i < s.n_loops; i++)
        text_printf(t, "{GEMM_%c, %" PRId64 "}, ", "MNK"[s.loops[i].axis], s.loops[i].step);
    text_printf(t, "}, .pack_a = %d, .pack_b = %d, .pad = %d, .dots = %d};\n", s.pack_a, s.pack_b,
                s.pad, s.dots);
}

static const char *source_text(Arena *a, const char *name, const TunedGemm *tuned) {
    const GemmProblem *p = &tuned->problem;
    const char *isa = isa_name(cpu_float_isa());
    Text t = {.arena = a};
    text_put(&t, "/* Made by meshc tune. The new names let one program link many such files. */\n");
    const char *shared[] = {"gemm_nest", "gemm_apply_epilogue", "gemm_nest_scratch_bytes",
                            arena_printf(a, "gemm_kernel_%s", isa)};
    for (int i = 0; i < COUNT_OF(shared); i++)
        text_printf(&t, "#define %s %s_%s\n", shared[i], name, shared[i]);
    bool done[COUNT_OF(sources)] = {0};
    append_source(&t, arena_printf(a, "kernels/gemm/gemm_%s.c", isa), done);
    append_source(&t, "kernels/gemm/gemm_nest.c", done);

    text_put(&t, "#include <stdlib.h>\n\n");
    append_signature(&t, name, p);
    text_put(&t, " {\n");
    for (GemmAxis axis = 0; axis < GEMM_AXES; axis++)
        if (!is_dynamic(p, axis))
            text_printf(&t, "    const int64_t %c = %" PRId64 ";\n", "mnk"[axis], p -> sizes[axis]);
    append_schedule(&t, tuned);
    text_printf(
        &t,
        "    const GemmKernel *kernel = gemm_kernel_%s();\n"
        "    if (m <= 0 || n <= 0) return 0;\n"
        "    size_t bytes = gemm_nest_scratch_bytes(kernel, &schedule, (int64_t[]){m, n, k});\n"
        "    float *scratch = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : NULL;\n"
        "    if (bytes && !scratch) return -1;\n"
        "    for (int64_t i = 0; i < %" PRId64 "; i++) {\n"
        "        GemmProduct p = {.tile = {.m = m, .n = n, .k = k, .a = a + i * m * k, %s,\n"
        "                                  .b = b + i * k * n, .b_step = %s,\n"
        "                                  .c = c + i * m * n, .c_row = n}, .b_column = %s};\n"
        "        gemm_nest(kernel, &schedule, &p, scratch);\n"
        "    }\n"
        "    free(scratch);\n"
        "    return 0;\n"
        "}\n",
        isa, p->batch,
        p->spec == SPEC_KM_KN ? ".a_row = 1, .a_step = m" : ".a_row = k, .a_step = 1",
        p->spec == SPEC_MK_NK ? "1" : "n", p->spec == SPEC_MK_NK ? "k" : "1");
    return text_string(&t);
}

/* The shell splits $CC into words, as make does. The paths are arguments, never shell text. */
static Status compile_object(Arena *a, const char *source, const char *object) {
    static const char *const isa_flags[ISA_END] = {
        "", "", [ISA_AVX2] = "-mavx2 -mfma -mf16c", [ISA_AVX512] = "-mavx512f -mfma"};
    char *partial = arena_printf(a, "%s.%d.partial", object, (int)getpid());
    char *script = arena_printf(a, "exec ${CC:-cc} -std=c11 -O3 -fPIC %s -c \"$1\" -o \"$2\"",
                                isa_flags[cpu_float_isa()]);
    char *words[] = {"sh", "-c", script, "meshc", (char *)source, partial, NULL};
    pid_t child;
    int outcome = -1;
    if (posix_spawn(&child, "/bin/sh", NULL, NULL, words, environ) == 0)
        while (waitpid(child, &outcome, 0) < 0 && errno == EINTR) continue;
    if (outcome == 0 && rename(partial, object) == 0) return STATUS_OK;
    unlink(partial);
    return FAIL(a->cx, STATUS_FAILED, FILE_LOC(source),
                "could not be compiled; set CC to gcc or clang, or leave --object-dir out");
}

Status tune_write_object(Arena *a, const char *folder, const TunedGemm *tuned) {
    TunedGemm plain = *tuned;
    plain.problem.packed = false; /* The caller has B as it is. */
    const char *stem = problem_stem(a, &plain.problem, NULL);
    const char *name = arena_printf(a, "matmul_%s", stem);
    const char *path = arena_printf(a, "%s%s/%s", *folder == '/' ? "" : "./", folder, stem);
    const char *source = arena_printf(a, "%s.c", path);
    const char *code = source_text(a, name, &plain), *header = header_text(a, name, &plain);
    TRY(write_whole_file(a, source, code, strlen(code)));
    TRY(compile_object(a, source, arena_printf(a, "%s.o", path)));
    return write_whole_file(a, arena_printf(a, "%s.h", path), header, strlen(header));
}
