/* A heat solver that asks a model for its source term in every step.
 *
 * The last rank only reports. The others form a communicator, and each keeps some rows of the
 * plate. They hand meshc those rows, and get the same rows of the source back: no rank holds the
 * whole. */
#include <meshc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 50, COLUMNS = 32, MAX_STEPS = 1000 };
static const float COOL_ENOUGH = 0.25F;

typedef struct {
    MPI_Comm comm;
    int rank, size, first_row, n_rows;
    float (*u)[COLUMNS]; /* This rank's rows, between two rows of halo. */
    float (*next)[COLUMNS];
} Plate;

__attribute__((noreturn)) static void fail(const char *why) {
    fprintf(stderr, "solver: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void check(meshc_status status) {
    if (status != MESHC_OK) fail(meshc_error());
}

/* The rows are dealt out as meshc does it. A block of cells starts hot. */
static Plate make_plate(MPI_Comm comm) {
    Plate p = {.comm = comm};
    MPI_Comm_rank(comm, &p.rank);
    MPI_Comm_size(comm, &p.size);
    int each = ROWS / p.size, extra = ROWS % p.size;
    p.n_rows = each + (p.rank < extra);
    p.first_row = p.rank * each + (p.rank < extra ? p.rank : extra);
    p.u = calloc((size_t)p.n_rows + 2, sizeof *p.u);
    p.next = calloc((size_t)p.n_rows + 2, sizeof *p.u);
    if (!p.u || !p.next) fail("out of memory");
    for (int i = 0; i < p.n_rows; i++)
        for (int j = 8; j < 16; j++) p.u[1 + i][j] = p.first_row + i >= 14 && p.first_row + i < 28;
    return p;
}

static void exchange_halos(const Plate *p) {
    int up = p->rank > 0 ? p->rank - 1 : MPI_PROC_NULL;
    int down = p->rank + 1 < p->size ? p->rank + 1 : MPI_PROC_NULL;
    MPI_Sendrecv(p->u[1], COLUMNS, MPI_FLOAT, up, 0, p->u[p->n_rows + 1], COLUMNS, MPI_FLOAT, down,
                 0, p->comm, MPI_STATUS_IGNORE);
    MPI_Sendrecv(p->u[p->n_rows], COLUMNS, MPI_FLOAT, down, 0, p->u[0], COLUMNS, MPI_FLOAT, up, 0,
                 p->comm, MPI_STATUS_IGNORE);
}

static void advance(Plate *p, const float *source) {
    float(*u)[COLUMNS] = p->u;
    for (int i = 1; i <= p->n_rows; i++)
        for (int j = 1; j < COLUMNS - 1; j++) {
            float around = u[i - 1][j] + u[i + 1][j] + u[i][j - 1] + u[i][j + 1];
            p->next[i][j] = 0.2F * (u[i][j] + around) + 0.02F * source[(i - 1) * COLUMNS + j];
        }
    p->u = p->next;
    p->next = u;
}

static void solve(MPI_Comm comm, const char *model, int reporter) {
    Plate p = make_plate(comm);
    char u_tiles[32], source_tiles[32];
    snprintf(u_tiles, sizeof u_tiles, "--tile=u=%d", p.size);
    snprintf(source_tiles, sizeof source_tiles, "--tile=source=%d", p.size);
    /* In one part, every rank gets all of `peak`. */
    const char *options[] = {u_tiles, source_tiles, "--tile=peak=1", "--threads=1", NULL};
    meshc_session *session;
    check(meshc_open(model, MPI_Comm_c2f(comm), options, &session));

    for (int step = 0, last = 0; !last; step++) {
        int64_t shape[] = {p.n_rows, COLUMNS};
        meshc_tensor u = {"u", MESHC_F32, 2, shape, p.u[1]};
        check(meshc_run(session, &u, 1));
        const float *peak = meshc_result(session, "peak")->data;
        last = *peak < COOL_ENOUGH || step == MAX_STEPS;
        if (p.rank == 0) MPI_Send(peak, 1, MPI_FLOAT, reporter, last, MPI_COMM_WORLD);
        exchange_halos(&p);
        advance(&p, meshc_result(session, "source")->data);
    }
    meshc_close(session);
    free(p.u);
    free(p.next);
}

static void report(void) {
    for (int step = 0, last = 0; !last; step++) {
        float peak;
        MPI_Status status;
        MPI_Recv(&peak, 1, MPI_FLOAT, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        last = status.MPI_TAG;
        if (step % 10 == 0 || last) printf("step %d: peak %.6f\n", step, peak);
    }
}

int main(int argc, char **argv) {
    int provided, rank, size;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 2 || size < 2 || size > ROWS + 1) fail("usage: mpirun -np 2..51 solver MODEL");
    int reporter = size - 1;
    MPI_Comm solvers;
    MPI_Comm_split(MPI_COMM_WORLD, rank == reporter ? MPI_UNDEFINED : 0, rank, &solvers);
    if (rank == reporter) {
        report();
    } else {
        solve(solvers, argv[1], reporter);
        MPI_Comm_free(&solvers);
    }
    MPI_Finalize();
    return 0;
}
