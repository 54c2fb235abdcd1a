/* Times meshc_run as a solver's step sees it: `solver_timer MODEL CALLS [tiles|changing]`, under
 * mpirun. The model takes x, of 8 floats a rank, and gives y. Prints the best and the median of
 * some rounds, in microseconds a call. With "allreduce" for the model, it times one small
 * MPI_Allreduce instead. */
#include <meshc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 21, PER_RANK = 8 };

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void require(int holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "solver_timer: %s\n", otherwise);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    int provided, rank, size;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc >= 3, "usage: solver_timer MODEL CALLS [tiles|changing]");
    const long calls = strtol(argv[2], NULL, 10);
    const int is_tiled = argc > 3, changes = is_tiled && strcmp(argv[3], "changing") == 0;
    char x_tiles[32], y_tiles[32];
    snprintf(x_tiles, sizeof x_tiles, "--tile=x=%d", size);
    snprintf(y_tiles, sizeof y_tiles, "--tile=y=%d", size);
    const char *options[] = {"--threads=1", "--split=data", is_tiled ? x_tiles : NULL, y_tiles,
                             NULL};
    meshc_session *session = NULL;
    if (strcmp(argv[1], "allreduce") != 0)
        require(!meshc_open(argv[1], MPI_Comm_c2f(MPI_COMM_WORLD), options, &session),
                meshc_error());
    float *values = calloc((size_t)size * PER_RANK, sizeof *values);
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const double start = MPI_Wtime();
        for (long i = 0; i < calls; i++) {
            const int64_t length = is_tiled ? PER_RANK - (changes & i) : (int64_t)PER_RANK * size;
            const meshc_tensor x = {"x", MESHC_F32, 1, &length, values};
            if (session)
                require(!meshc_run(session, &x, is_tiled || rank == 0), meshc_error());
            else
                MPI_Allreduce(MPI_IN_PLACE, values, 6, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        }
        times[round] = 1e6 * (MPI_Wtime() - start) / (double)calls;
    }
    qsort(times, ROUNDS, sizeof *times, compare);
    if (rank == 0) printf("%f %f\n", times[0], times[ROUNDS / 2]);
    free(values);
    meshc_close(session);
    MPI_Finalize();
    return 0;
}
