#include "launcher/comm/exchange.h"

#include "launcher/comm/world_mpi.h"

Status world_exchange(Ctx *cx, const World *w, int peer, const void *sent, int sent_bytes,
                      void *received, int received_bytes) {
    if (world_is_lost(w)) return world_loss(cx, w);
    MPI_Comm comm = MPI_Comm_f2c(w->comm);
    MPI_Request receiving = MPI_REQUEST_NULL, sending = MPI_REQUEST_NULL;
    int code = MPI_Irecv(received, received_bytes, MPI_BYTE, peer, TAG_EXCHANGE, comm, &receiving);
    if (code == MPI_SUCCESS)
        code = MPI_Isend(sent, sent_bytes, MPI_BYTE, peer, TAG_EXCHANGE, comm, &sending);
    TRY(world_wait(cx, w, peer, code, &receiving));
    return world_wait(cx, w, peer, code, &sending);
}
