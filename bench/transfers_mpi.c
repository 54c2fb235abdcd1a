/* What transfers.py compares with: the same transfers, written by hand for two ranks.
 *
 *   transfers_mpi relay BYTES HOPS ROUNDS     passes a message back and forth
 *   transfers_mpi reshard SIDE HOPS ROUNDS    f32[SIDE,SIDE] from rows to columns and back
 *   transfers_mpi gather BYTES HOPS ROUNDS    an out-of-place all-gather of that many in all
 *
 * Prints the least time of a round, in microseconds per hop. As in a lowered program, each hop
 * sends what the one before it wrote, and a rank takes turns with two buffers. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void relay(int rank, char *buffers[2], int bytes, int hops) {
    for (int hop = 0; hop < hops; hop++) {
        if (hop % 2 == rank)
            MPI_Send(buffers[hop / 2 % 2], bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(buffers[(hop + 1) / 2 % 2], bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
    }
}

static void reshard(char *buffers[2], int side, int hops) {
    int half = side / 2, half_row = half * (int)sizeof(float);
    MPI_Datatype block;
    MPI_Type_vector(half, half, side, MPI_FLOAT, &block);
    MPI_Type_commit(&block);
    /* The quarters of the matrix in a tile of rows, and in a tile of columns. */
    const struct {
        int counts[2], offsets[2];
        MPI_Datatype types[2];
    } tiles[2] = {{{1, 1}, {0, half_row}, {block, block}},
                  {{half * half, half * half}, {0, half * half_row}, {MPI_FLOAT, MPI_FLOAT}}};
    for (int hop = 0; hop < hops; hop++) {
        int from = hop % 2, to = !from;
        MPI_Alltoallw(buffers[from], tiles[from].counts, tiles[from].offsets, tiles[from].types,
                      buffers[to], tiles[to].counts, tiles[to].offsets, tiles[to].types,
                      MPI_COMM_WORLD);
    }
    MPI_Type_free(&block);
}

static void gather(char *buffers[2], int bytes, int hops) {
    for (int hop = 0; hop < hops; hop++)
        MPI_Allgather(buffers[0], bytes / 2, MPI_BYTE, buffers[1], bytes / 2, MPI_BYTE,
                      MPI_COMM_WORLD);
}

/* As the launcher does: large blocks get huge pages. */
static char *allocate(size_t bytes) {
    enum { HUGE_PAGE = 2 << 20 };
    char *memory = aligned_alloc(HUGE_PAGE, (bytes / HUGE_PAGE + 1) * HUGE_PAGE);
    if (memory && bytes >= 4 * (size_t)HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static int number(const char *text) { return (int)strtol(text, NULL, 10); }

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    int rank = 0, size = number(argv[2]), hops = number(argv[3]);
    int resharding = strcmp(argv[1], "reshard") == 0;
    size_t bytes = resharding ? sizeof(float) * size * size / 2 : (size_t)size;
    char *memory = allocate(2 * bytes);
    if (!memory) return 1;
    char *buffers[2] = {memset(memory, 1, 2 * bytes), memory + bytes};

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double least = 0;
    for (int round = 0; round < number(argv[4]); round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        if (resharding)
            reshard(buffers, size, hops);
        else if (strcmp(argv[1], "gather") == 0)
            gather(buffers, size, hops);
        else
            relay(rank, buffers, size, hops);
        double seconds = MPI_Wtime() - start;
        if (round == 0 || seconds < least) least = seconds;
    }
    if (rank == 0) printf("%f\n", least / hops * 1e6);
    MPI_Finalize();
    free(memory);
    return 0;
}
