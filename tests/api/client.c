/* A user's MPI program on meshc.h, in C99. `client CASE FOLDER` checks one case, with the models of
 * that folder; tests/python/runtime/test_c_api.py starts it. */
#include <fenv.h>
#include <locale.h>
#include <meshc.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

__attribute__((noreturn)) static void fail(int line, const char *what) {
    fprintf(stderr, "rank %d, line %d: %s; the last error: %s\n", rank, line, what, meshc_error());
    _exit(1);
}

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define CHECK_FAILS(call, status, text) CHECK((call) == (status) && strstr(meshc_error(), text))
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define SHAPE(...) ((const int64_t[]){__VA_ARGS__})

static int world(void) { return MPI_Comm_c2f(MPI_COMM_WORLD); }

static meshc_session *open_model(const char *path, int comm, const char *const *options) {
    meshc_session *s = NULL;
    CHECK(meshc_open(path, comm, options, &s) == MESHC_OK && s);
    return s;
}

static const float *floats(const meshc_session *s, const char *name) {
    const meshc_tensor *t = meshc_result(s, name);
    CHECK(t && t->type == MESHC_F32);
    return t->data;
}

/* turn.meshir gives y = 2 * transpose(x). */
static void check_turn(meshc_session *s, int leads, int rows, float start) {
    enum { COLUMNS = 3, MOST_ROWS = 16 };
    float x[MOST_ROWS * COLUMNS];
    for (int i = 0; i < rows * COLUMNS; i++) x[i] = start + (float)i;
    meshc_tensor input = {"x", MESHC_F32, 2, SHAPE(rows, COLUMNS), x};
    CHECK(meshc_run(s, leads ? &input : NULL, leads ? 1 : 0) == MESHC_OK);
    const meshc_tensor *y = meshc_result(s, "y");
    CHECK((y != NULL) == leads && !meshc_result(s, "x"));
    if (!y) return;
    CHECK(y->n_axes == 2 && y->shape[0] == COLUMNS && y->shape[1] == rows);
    for (int i = 0; i < rows * COLUMNS; i++)
        CHECK(floats(s, "y")[i % COLUMNS * rows + i / COLUMNS] == 2 * x[i]);
}

/* ---- Without MPI */

static void check_arguments(meshc_session *s) {
    float x[4] = {0};
    const int64_t *shape = SHAPE(1, 3);
    const struct {
        meshc_tensor input;
        meshc_status status;
        const char *text;
    } wrong[] = {
        {{NULL, MESHC_F32, 2, shape, x}, MESHC_USAGE, "has no name"},
        {{"xx", MESHC_F32, 2, shape, x}, MESHC_REFUSED, "no input \"xx\""},
        {{"x", (meshc_type)8, 2, shape, x}, MESHC_REFUSED, "no element type"},
        {{"x", MESHC_F32, -1, shape, x}, MESHC_REFUSED, "-1 axes"},
        {{"x", MESHC_F32, 13, shape, x}, MESHC_REFUSED, "13 axes"},
        {{"x", MESHC_F32, 2, NULL, x}, MESHC_USAGE, "has no shape"},
        {{"x", MESHC_F32, 2, SHAPE(-2, 3), x}, MESHC_REFUSED, "negative size"},
        {{"x", MESHC_F32, 2, SHAPE(INT64_MAX, 3), x}, MESHC_REFUSED, "2^48"},
        {{"x", MESHC_F32, 2, SHAPE(1, 4), x}, MESHC_REFUSED, "must be f32[rows,3]"},
        {{"x", MESHC_F32, 2, shape, NULL}, MESHC_USAGE, "has no data"},
        {{"x", MESHC_F32, 2, shape, (char *)x + 1}, MESHC_USAGE, "not aligned"},
    };
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        CHECK_FAILS(meshc_run(s, &wrong[i].input, 1), wrong[i].status, wrong[i].text);
        CHECK(!meshc_result(s, "y"));
        check_turn(s, 1, 2, (float)i);
    }
    meshc_tensor good = {"x", MESHC_F32, 2, shape, x}, twice[] = {good, good};
    CHECK_FAILS(meshc_run(s, twice, 2), MESHC_REFUSED, "given twice");
    CHECK_FAILS(meshc_run(s, NULL, 1), MESHC_USAGE, "NULL");
    CHECK_FAILS(meshc_run(s, NULL, 0), MESHC_REFUSED, "is missing");
    CHECK_FAILS(meshc_run(NULL, &good, 1), MESHC_USAGE, "NULL");
    CHECK(meshc_run(s, &(meshc_tensor){"x", MESHC_F32, 2, SHAPE(0, 3), NULL}, 1) == MESHC_OK);
}

/* The test supplies a locale with a decimal comma. */
static void check_foreign_modes(void) {
    CHECK(setlocale(LC_NUMERIC, "comma") && fesetround(FE_UPWARD) == 0);
    const int traps =
        feenableexcept(FE_OVERFLOW | FE_DIVBYZERO | FE_INVALID) < 0 ? 0 : fegetexcept();
    meshc_session *s = open_model("modes.meshir", MESHC_NO_MPI, NULL);
    float x[] = {3e38F, 0x1p-30F};
    CHECK(meshc_run(s, &(meshc_tensor){"x", MESHC_F32, 1, SHAPE(2), x}, 1) == MESHC_OK);
    CHECK(fegetround() == FE_UPWARD && fegetexcept() == traps &&
          *localeconv()->decimal_point == ',');
    CHECK(fesetenv(FE_DFL_ENV) == 0 && setlocale(LC_NUMERIC, "C"));
    CHECK(floats(s, "y")[0] > 3.4e38F && floats(s, "y")[1] == 1.5F);
    x[0] = 0;
    CHECK(floats(s, "x")[0] == 3e38F);
    meshc_close(s);
}

static void check_state_that_cannot_start_empty(void) {
    meshc_session *s = open_model("recall.meshir", MESHC_NO_MPI, WORDS("--carry=kept=memory"));
    const float x = 1, memory[] = {3, 4};
    const meshc_tensor inputs[] = {{"x", MESHC_F32, 1, SHAPE(1), &x},
                                   {"memory", MESHC_F32, 1, SHAPE(2), memory}};
    CHECK_FAILS(meshc_run(s, inputs, 1), MESHC_REFUSED, "cannot start empty");
    for (size_t n = 2; n > 0; n--)
        CHECK(meshc_run(s, inputs, n) == MESHC_OK && *floats(s, "y") == 8);
    meshc_close(s);
}

/* Linux takes a signal stack this small only from a process that has not asked for AMX, and then
 * refuses that. Q4_0 stores the weights of steps.meshir as -8, 2 and zeros. */
static void check_quantising_beside_a_small_signal_stack(void) {
    enum { ROWS = 16, COLUMNS = 32 };
    static char room[8192];
    stack_t before;
    CHECK(sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, &before) == 0);
    float x[ROWS][COLUMNS] = {[ROWS - 1] = {127, 1 + 0x1p-9F}};
    for (int exact = 0; exact < 2; exact++) {
        meshc_session *s = open_model("steps.meshir", MESHC_NO_MPI,
                                      WORDS("--quantize=q4_0", exact ? "--activations=f32" : NULL));
        CHECK(meshc_run(s, &(meshc_tensor){"x", MESHC_F32, 2, SHAPE(ROWS, COLUMNS), x}, 1) ==
              MESHC_OK);
        const float error =
            floats(s, "y")[ROWS - 1] - (-8 * 127 + 2 * (exact ? x[ROWS - 1][1] : 1));
        CHECK(error > -1e-3F && error < 1e-3F);
        meshc_close(s);
    }
    CHECK(sigaltstack(&before, NULL) == 0);
}

static void alone(void) {
    meshc_session *s = (meshc_session *)&rank;
    CHECK_FAILS(meshc_open("turn.meshir", 0, NULL, &s), MESHC_USAGE, "MPI has not been started");
    CHECK(!s);
    CHECK_FAILS(meshc_open(NULL, MESHC_NO_MPI, NULL, &s), MESHC_USAGE, "NULL");
    CHECK_FAILS(meshc_open("turn.meshir", MESHC_NO_MPI, NULL, NULL), MESHC_USAGE, "NULL");
    CHECK_FAILS(meshc_open("turn.meshir", MESHC_NO_MPI, WORDS("--random-inputs"), &s), MESHC_USAGE,
                "takes --");
    meshc_close(NULL);
    s = open_model("turn.meshir", MESHC_NO_MPI, NULL);
    check_arguments(s);
    CHECK(!meshc_notice(s, 0) && !meshc_notice(NULL, 0));
    const double wide[] = {0.1, 0.2, 0.3};
    for (int i = 0; i < 2; i++)
        CHECK(meshc_run(s, &(meshc_tensor){"x", MESHC_F64, 2, SHAPE(1, 3), wide}, 1) == MESHC_OK);
    CHECK(strstr(meshc_notice(s, 0), "from f64 to f32") && !meshc_notice(s, 1));
    meshc_close(s);
    check_foreign_modes();
    check_quantising_beside_a_small_signal_stack();
    check_state_that_cannot_start_empty();
    int started;
    MPI_Initialized(&started);
    CHECK(!started);
}

/* ---- Whole tensors */

static void check_ports(const meshc_session *s) {
    const meshc_port *x = meshc_input(s, 0);
    CHECK(x && !strcmp(x->name, "x") && x->type == MESHC_F32 && x->n_axes == 2 && !x->optional);
    CHECK(x->shape[0] == -1 && !strcmp(x->symbols[0], "rows"));
    CHECK(x->shape[1] == 3 && !x->symbols[1]);
    CHECK(!strcmp(meshc_output(s, 0)->name, "y") && !meshc_output(s, 1) && !meshc_input(s, 1));
}

static void check_results_as_inputs(meshc_session *s) {
    check_turn(s, rank == 0, 3, 0);
    for (int round = 0; round < 4; round++) {
        meshc_tensor x = {0};
        if (rank == 0) x = *meshc_result(s, "y");
        x.name = "x";
        CHECK(meshc_run(s, &x, 1) == MESHC_OK);
    }
    for (int i = 0; rank == 0 && i < 9; i++) CHECK(floats(s, "y")[i % 3 * 3 + i / 3] == 32.F * i);
}

static void whole(void) {
    cpu_set_t cores[2];
    struct sigaction handlers[2][SIGSYS];
    int n_variables[2] = {0};
    meshc_session *s = NULL;
    for (int after = 0; after < 2; after++) {
        if (after) {
            const char *const *options = WORDS("--split", "data", "--threads=2");
            s = open_model(rank ? NULL : "turn.meshir", world(), rank ? NULL : options);
            check_ports(s);
            for (int rows = 1; rows < 9; rows += 3) check_turn(s, rank == 0, rows, 1);
            check_results_as_inputs(s);
        }
        while (environ[n_variables[after]]) n_variables[after]++;
        sched_getaffinity(0, sizeof *cores, &cores[after]);
        for (int i = 1; i < SIGSYS; i++) sigaction(i, NULL, &handlers[after][i]);
    }
    CHECK(CPU_EQUAL(&cores[0], &cores[1]) && n_variables[0] == n_variables[1]);
    for (int i = 1; i < SIGSYS; i++) CHECK(handlers[0][i].sa_handler == handlers[1][i].sa_handler);
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    CHECK(handler == MPI_ERRORS_ARE_FATAL);
    meshc_close(s);
}

static void failures(void) {
    meshc_session *s;
    CHECK_FAILS(meshc_open("none.onnx", world(), NULL, &s), MESHC_REFUSED,
                "none.onnx: cannot open");
    CHECK_FAILS(meshc_open("turn.meshir", world(), WORDS("--spilt=data"), &s), MESHC_USAGE,
                "did you mean \"--split\"");
    CHECK_FAILS(meshc_open("turn.meshir", world(), WORDS("-n", "7"), &s), MESHC_USAGE, "7 ranks");
    CHECK_FAILS(meshc_open("turn.meshir", world(), WORDS("--fork=off", "--fork", "auto"), &s),
                MESHC_USAGE, "--fork is given twice");
    CHECK_FAILS(meshc_open(rank == 2 ? "pick.meshir" : "turn.meshir", world(), NULL, &s),
                MESHC_USAGE, "rank 2 opens pick.meshir");
    CHECK_FAILS(meshc_open("turn.meshir", MPI_Comm_c2f(MPI_COMM_NULL), NULL, &s), MESHC_USAGE,
                "no communicator");

    s = open_model("pick.meshir", world(), NULL);
    int64_t index = 9;
    meshc_tensor input = {"index", MESHC_I64, 1, SHAPE(1), &index};
    CHECK_FAILS(meshc_run(s, &input, 1), MESHC_FAILED, "pick.meshir:");
    CHECK(strstr(meshc_error(), "%entry = Gather(%table, %index)"));
    CHECK_FAILS(rank == 1 ? meshc_reset(s) : meshc_run(s, &input, 1), MESHC_USAGE,
                "rank 1 resets the session while rank 0 runs it");
    index = 2;
    CHECK(meshc_run(s, &input, 1) == MESHC_OK && (rank || *floats(s, "picked") == 30));

    for (int i = 0; rank != 1 && i < 2; i++)
        CHECK_FAILS(meshc_run(s, &input, 1), MESHC_LOST, i ? "has ended" : "rank 1 has closed");
    meshc_close(s);
}

static void silence(void) {
    meshc_session *s = open_model("turn.meshir", world(), WORDS("--peer-timeout=3"));
    if (rank == 1) raise(SIGSTOP);
    for (int i = 0; i < 2; i++) CHECK_FAILS(meshc_run(s, NULL, 0), MESHC_LOST, "rank 1");
    meshc_close(s);
    MPI_Abort(MPI_COMM_WORLD, 7);
}

static void funneled(void) {
    meshc_session *s;
    CHECK_FAILS(meshc_open("turn.meshir", world(), WORDS("--peer-timeout=3"), &s), MESHC_USAGE,
                "MPI_THREAD_MULTIPLE");
    s = open_model("turn.meshir", world(), NULL);
    CHECK(rank || strstr(meshc_notice(s, 0), "a silent rank"));
    meshc_session *none;
    CHECK_FAILS(meshc_open("none.onnx", world(), NULL, &none), MESHC_REFUSED, "none.onnx");
    CHECK(rank || (strstr(meshc_notice(none, 0), "a silent rank") && !meshc_notice(none, 1)));
    check_turn(s, rank == 0, 2, 0);
    meshc_close(s);
}

/* ---- Tiles */

/* Even if the other rank runs instead, and has sent its part of new ones. */
static void check_results_outlast_a_reset(void) {
    meshc_session *s = open_model("turn.meshir", world(), WORDS("--tile=x=2", "--split=data"));
    float row[] = {1, 2, 3};
    const meshc_tensor x = {"x", MESHC_F32, 2, SHAPE(1, 3), row};
    CHECK(meshc_run(s, &x, 1) == MESHC_OK);
    const float *y = rank ? NULL : floats(s, "y");
    row[0] = 7;
    if (rank == 0) usleep(50000);
    CHECK_FAILS(rank ? meshc_run(s, &x, 1) : meshc_reset(s), MESHC_USAGE, "rank 0 resets");
    CHECK(rank || (y && floats(s, "y") == y && y[0] == 2 && y[1] == 2));
    meshc_close(s);
}

/* Two ranks hold two rows and one. Each run takes the tiles that the run before gave. */
static void tiles(void) {
    meshc_session *s = open_model("turn.meshir", world(), WORDS("--tile", "x=2", "--tile", "y=2"));
    const float all[] = {0, 1, 2, 3, 4, 5, 6, 7, 8};
    meshc_tensor x = {"x", MESHC_F32, 2, SHAPE(2 - rank, 3), all + 6 * rank};
    for (int round = 0; round < 4; round++) {
        CHECK(meshc_run(s, &x, 1) == MESHC_OK);
        x = *meshc_result(s, "y");
        x.name = "x";
    }
    CHECK(x.shape[0] == 2 - rank && x.shape[1] == 3);
    for (int i = 0; i < 6 - 3 * rank; i++) CHECK(floats(s, "y")[i] == 16 * all[6 * rank + i]);
    meshc_close(s);
    check_results_outlast_a_reset();
}

/* ---- Several sessions */

static void *run_many(void *session) {
    for (int i = 0; i < 20; i++) check_turn(session, rank == 0, 4 + i % 2, (float)i);
    return NULL;
}

static void several(void) {
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    meshc_session *own = open_model("turn.meshir", MPI_Comm_c2f(half), WORDS("--split=data"));
    MPI_Comm_free(&half);
    /* The program's own receive, which matches anything, must get none of meshc's messages. */
    int note = -1;
    MPI_Request request;
    MPI_Irecv(&note, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);

    meshc_session *shared[2];
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        shared[i] = open_model("turn.meshir", world(), WORDS("--split=data"));
    for (int i = 0; i < 2; i++) CHECK(!pthread_create(&threads[i], NULL, run_many, shared[i]));
    for (int i = 0; i < 5 + rank % 2; i++) check_turn(own, rank >= size - 2, 5, (float)(rank % 2));
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    MPI_Send(&rank, 1, MPI_INT, rank, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(note == rank);

    meshc_close(shared[0]);
    MPI_Finalize(); /* With two still open. */
    CHECK_FAILS(meshc_run(own, NULL, 0), MESHC_LOST, "has ended");
    CHECK_FAILS(meshc_open("turn.meshir", 0, NULL, &shared[0]), MESHC_USAGE, "MPI has ended");
    meshc_close(own);
    meshc_close(shared[1]);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*check)(void);
    } cases[] = {{"alone", alone},      {"whole", whole}, {"failures", failures},
                 {"silence", silence},  {"tiles", tiles}, {"several", several},
                 {"funneled", funneled}};
    CHECK(argc == 3 && chdir(argv[2]) == 0);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(argv[1], cases[i].name) != 0) continue;
        int provided, ended = cases[i].check == alone;
        if (!ended) {
            int level = cases[i].check == funneled ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE;
            MPI_Init_thread(NULL, NULL, level, &provided);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Comm_size(MPI_COMM_WORLD, &size);
        }
        cases[i].check();
        if (!ended) MPI_Finalized(&ended);
        if (!ended) MPI_Finalize();
        return 0;
    }
    return 2;
}
