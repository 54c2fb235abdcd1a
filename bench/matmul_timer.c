/* Times f32 products of row-major matrices, packing included, in meshc and its peers.
 * bench/matmul.py runs this as `matmul_timer THREADS SIZES_FILE LIBRARY`, and reads one line per
 * size: the size and the median GFLOP/s. Each library has a process of its own, since their idle
 * threads spin. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "driver/tune/trial.h"
#include "formats/size_list.h"
#include "formats/tuning.h"

typedef void CblasSgemm(int order, int turn_a, int turn_b, int m, int n, int k, float alpha,
                        const float *a, int lda, const float *b, int ldb, float beta, float *c,
                        int ldc);
typedef int DnnlSgemm(char turn_a, char turn_b, int64_t m, int64_t n, int64_t k, float alpha,
                      const float *a, int64_t lda, const float *b, int64_t ldb, float beta,
                      float *c, int64_t ldc);

enum { CBLAS_ROW_MAJOR = 101, CBLAS_AS_IT_IS = 111 };

static CblasSgemm *cblas_sgemm;
static DnnlSgemm *dnnl_sgemm;

static void run_peer(Trial *t) {
    const int64_t *sizes = t->problem.sizes;
    const int m = (int)sizes[GEMM_M], n = (int)sizes[GEMM_N], k = (int)sizes[GEMM_K];
    for (int64_t i = 0; i < t->problem.batch; i++) {
        const float *a = t->a + i * m * k, *b = t->b + i * k * n;
        float *c = t->c + i * m * n;
        if (dnnl_sgemm)
            dnnl_sgemm('N', 'N', m, n, k, 1, a, k, b, n, 0, c, n);
        else
            cblas_sgemm(CBLAS_ROW_MAJOR, CBLAS_AS_IT_IS, CBLAS_AS_IT_IS, m, n, k, 1, a, k, b, n, 0,
                        c, n);
    }
}

static Status load_peer(Ctx *cx, const char *library) {
    void *peer = dlopen(library, RTLD_NOW);
    if (!peer) return REFUSE(cx, NO_LOC, "%s", dlerror());
    dnnl_sgemm = (DnnlSgemm *)dlsym(peer, "dnnl_sgemm");
    cblas_sgemm = (CblasSgemm *)dlsym(peer, "cblas_sgemm");
    if (!dnnl_sgemm && !cblas_sgemm) return REFUSE(cx, FILE_LOC(library), "has no sgemm");
    return STATUS_OK;
}

static Status time_sizes(Ctx *cx, void *arguments) {
    char **words = arguments;
    int threads = (int)max_i64(1, strtol(words[1], NULL, 10));
    GemmProblems problems = {0};
    TRY(size_list_read(&cx->arena, words[2], &(GemmProblem){0}, &problems));
    bool ours = same_text(words[3], "meshc");
    if (!ours) TRY(load_peer(cx, words[3]));
    for (int i = 0; i < problems.n; i++) {
        const GemmProblem *p = &problems.at[i];
        Trial t;
        TRY(trial_new(&cx->scratch, p, threads, &t));
        GemmShape shape = gemm_shape(&t.gemm);
        GemmConfig config = gemm_default_config(gemm_kernel(), &shape);
        TRY(trial_configure(&t, &config));
        void (*multiply)(Trial *) = ours ? trial_run : run_peer;
        const char *size = problem_sizes_text(&cx->scratch, p);
        if (!trial_is_right(&t, multiply)) return REFUSE(cx, NO_LOC, "%s: wrong result", size);
        int samples = dims_product(p->sizes, 0, GEMM_AXES) > 200000000 ? 5 : 21;
        printf("%s %.2f\n", size, trial_gflops(&t, multiply, samples));
        arena_reset(&cx->scratch);
    }
    return STATUS_OK;
}

int main(int n_words, char **words) {
    static Ctx cx;
    ctx_init(&cx);
    Status status = n_words == 4
                        ? ctx_guard(&cx, time_sizes, words)
                        : FAIL(&cx, STATUS_USAGE, NO_LOC, "usage: THREADS SIZES_FILE LIBRARY");
    if (status != STATUS_OK) fprintf(stderr, "matmul_timer: %s\n", cx.message);
    ctx_destroy(&cx);
    return (int)status;
}
