/* meshc: runs one tensor graph across the ranks of an MPI communicator. For C99 and C++;
 * meshc.f90 has the same for Fortran.
 *
 * The library never starts or ends MPI, exits, prints, binds threads to cores or handles signals.
 *
 * A call marked "collective" is made by every rank of the session, in the same order. It gives them
 * all the same status and message, unless that is MESHC_LOST. The other calls are local.
 * One thread at a time may use a session, and the session's MPI calls are made on that thread.
 * Sessions are independent of each other. */
#ifndef MESHC_H
#define MESHC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* Later releases may add failures. After any but MESHC_LOST, the session can run again. */
typedef enum meshc_status {
    MESHC_OK = 0,
    MESHC_REFUSED = 1, /* A bad model or input, found before anything ran. */
    MESHC_USAGE = 2,   /* A wrong option or argument. */
    MESHC_FAILED = 3,  /* The run failed on its data, or memory ran out. */
    MESHC_LOST = 5     /* The ranks are out of touch. The others may wait, so call MPI_Abort. */
} meshc_status;

/* The numbers are ONNX's. Later releases may add types. */
typedef enum meshc_type {
    MESHC_UNKNOWN = 0,
    MESHC_F32 = 1,
    MESHC_U8 = 2,
    MESHC_I8 = 3,
    MESHC_U16 = 4,
    MESHC_I16 = 5,
    MESHC_I32 = 6,
    MESHC_I64 = 7,
    MESHC_BOOL = 9, /* One byte. */
    MESHC_F16 = 10,
    MESHC_F64 = 11,
    MESHC_U32 = 12,
    MESHC_U64 = 13,
    MESHC_BF16 = 16
} meshc_type;

/* A whole tensor, or one rank's tile of it. This struct will not change. */
typedef struct meshc_tensor {
    const char *name;
    meshc_type type;
    int n_axes;
    const int64_t *shape;
    const void *data; /* Dense, row-major, and aligned for its type. */
} meshc_tensor;

/* An input or output, as far as the model declares it. Only the library makes these, and later
 * releases may add members at the end. */
typedef struct meshc_port {
    const char *name;
    meshc_type type;
    int n_axes;                 /* -1 if unknown. */
    const int64_t *shape;       /* Of the whole tensor; -1 where it is not fixed. */
    const char *const *symbols; /* By axis: a symbolic dimension's name, or NULL. */
    int optional;               /* Whether it is an input that a run may leave out. */
} meshc_port;

typedef struct meshc_session meshc_session;

/* In place of a communicator: this process alone, which then needs no MPI_Init. */
enum { MESHC_NO_MPI = -1 };

/* Such as "0.2.0". */
const char *meshc_version(void);

/* Why this thread's latest failed call failed: the place, the cause, and what to do. */
const char *meshc_error(void);

/* Collective over `comm`, which is MPI_Comm_c2f of an intracommunicator. The session works on a
 * duplicate of it. Reads an .onnx, .gguf, .meshir or .plan file, or a Hugging Face folder; the
 * first run loads the weights.
 *
 * `options` is NULL, or words of meshc's command line that end with NULL, such as
 * {"--split", "tensor", "--threads=4", NULL}. Rank 0's path and options hold for all ranks.
 * The others give NULL or the same; another model or option is refused.
 * After a failure, `*session` is NULL. */
meshc_status meshc_open(const char *path, int comm, const char *const *options,
                        meshc_session **session);

/* Collective, and due before MPI_Finalize. Does nothing with NULL. */
void meshc_close(meshc_session *session);

/* The model's inputs and outputs, from 0 on, and NULL after the last. They last until the session
 * is closed. */
const meshc_port *meshc_input(const meshc_session *session, size_t index);
const meshc_port *meshc_output(const meshc_session *session, size_t index);

/* What the session has had to say on this rank without failing, such as that it rounded an input or
 * runs slowly for some reason: from 0 on, and NULL after the last. Any collective call may add
 * notices, each text once. They last until the session is closed.
 *
 * For NULL, which a failed meshc_open leaves, they are those of that call, up to 8 KiB. They last
 * until this thread opens again. */
const char *meshc_notice(const meshc_session *session, size_t index);

/* Collective. Runs the model once. The inputs are only read, and only during the call; they may be
 * the results of the run before. Their shapes may change from run to run; a run with
 * the shapes of the one before adds only one small collective to the model's own messages.
 *
 * An input is given whole by rank 0. Other ranks leave it out, or its data NULL, or give the same.
 * But after the option `--tile NAME=AxB`, each rank gives its own tile. The tensor's first axis
 * is cut into A parts, its second into B, and so on, and rank r has the tile that is number
 * r mod (A * B * ...) in row-major order. Of an axis of n in p parts, the first n mod p parts have
 * one element more. With `NAME=...xAxB`, the last axes are cut instead of the first. Copies of an
 * input or a tile that differ between ranks are refused. */
meshc_status meshc_run(meshc_session *session, const meshc_tensor *inputs, size_t n_inputs);

/* An output of the latest run: this rank's tile if `--tile` names it, and else the whole of it, on
 * rank 0. NULL if there is none, as after a failure. It lasts until the next run, or the close. */
const meshc_tensor *meshc_result(const meshc_session *session, const char *name);

/* Collective. Forgets the state that `--carry` keeps, so that the next run is like the first. */
meshc_status meshc_reset(meshc_session *session);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
#endif
