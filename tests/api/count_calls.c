/* A PMPI layer that counts what a thread's calls of MPI send. repeats.py loads it before MPI. */
#pragma GCC visibility push(default) /* Not every mpi.h marks its functions as exported. */
#include <mpi.h>

static _Thread_local long long collectives, collective_bytes, messages, message_bytes;

/* Gives the four counts since the last call. */
void take_counts(long long *out);

void take_counts(long long *out) {
    out[0] = collectives, out[1] = collective_bytes, out[2] = messages, out[3] = message_bytes;
    collectives = collective_bytes = messages = message_bytes = 0;
}

static long long bytes_of(int n, MPI_Datatype type) {
    int size = 0;
    if (n) PMPI_Type_size(type, &size);
    return (long long)n * size;
}

#define COLLECTIVE(name, bytes, parameters, arguments)                                             \
    int MPI_##name parameters {                                                                    \
        collectives++;                                                                             \
        collective_bytes += (bytes);                                                               \
        return PMPI_##name arguments;                                                              \
    }

#define SEND(name, parameters, arguments)                                                          \
    int MPI_##name parameters {                                                                    \
        messages++;                                                                                \
        message_bytes += bytes_of(n, t);                                                           \
        return PMPI_##name arguments;                                                              \
    }

typedef const void *In;
typedef MPI_Datatype Type;
typedef MPI_Comm Comm;
typedef MPI_Request *Request;

/* clang-format off */
COLLECTIVE(Barrier, 0, (Comm c), (c))
COLLECTIVE(Ibarrier, 0, (Comm c, Request r), (c, r))
COLLECTIVE(Bcast, bytes_of(n, t), (void *p, int n, Type t, int root, Comm c), (p, n, t, root, c))
COLLECTIVE(Ibcast, bytes_of(n, t), (void *p, int n, Type t, int root, Comm c, Request r),
           (p, n, t, root, c, r))
COLLECTIVE(Allreduce, bytes_of(n, t), (In p, void *q, int n, Type t, MPI_Op op, Comm c),
           (p, q, n, t, op, c))
COLLECTIVE(Iallreduce, bytes_of(n, t), (In p, void *q, int n, Type t, MPI_Op op, Comm c, Request r),
           (p, q, n, t, op, c, r))
COLLECTIVE(Allgather, bytes_of(m, u), (In p, int n, Type t, void *q, int m, Type u, Comm c),
           (p, n, t, q, m, u, c))
COLLECTIVE(Iallgather, bytes_of(m, u),
           (In p, int n, Type t, void *q, int m, Type u, Comm c, Request r),
           (p, n, t, q, m, u, c, r))
COLLECTIVE(Igather, bytes_of(n, t),
           (In p, int n, Type t, void *q, int m, Type u, int root, Comm c, Request r),
           (p, n, t, q, m, u, root, c, r))
COLLECTIVE(Igatherv, bytes_of(n, t),
           (In p, int n, Type t, void *q, const int m[], const int at[], Type u, int root, Comm c,
            Request r),
           (p, n, t, q, m, at, u, root, c, r))
COLLECTIVE(Comm_idup, 0, (Comm c, Comm *out, Request r), (c, out, r))
COLLECTIVE(Comm_split_type, 0, (Comm c, int kind, int key, MPI_Info info, Comm *out),
           (c, kind, key, info, out))
COLLECTIVE(Comm_create_group, 0, (Comm c, MPI_Group g, int tag, Comm *out), (c, g, tag, out))
SEND(Send, (In p, int n, Type t, int to, int tag, Comm c), (p, n, t, to, tag, c))
SEND(Isend, (In p, int n, Type t, int to, int tag, Comm c, Request r), (p, n, t, to, tag, c, r))
SEND(Issend, (In p, int n, Type t, int to, int tag, Comm c, Request r), (p, n, t, to, tag, c, r))
/* clang-format on */
