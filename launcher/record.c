#include "launcher/record.h"

#include <limits.h>
#include <mpi.h>

Status record_gather(Arena *a, const World *w, const Record *own, Record *out) {
    *out = *own;
    if (w->size == 1) return STATUS_OK;
    MPI_Comm all = MPI_Comm_f2c(w->comm);
    int kept = (int)min_i64(own->n_events, INT_MAX / (int)sizeof(Event) / w->size);
    int bytes = kept * (int)sizeof(Event), truncated = own->truncated || kept < own->n_events;
    int *sizes = NEW_ARRAY(a, int, w->size), *starts = NEW_ARRAY(a, int, w->size + 1);
    out->times = NEW_ARRAY(a, RankTimes, w->size);
    int code = MPI_Gather(own->times, sizeof(RankTimes), MPI_BYTE, out->times, sizeof(RankTimes),
                          MPI_BYTE, 0, all);
    code |= MPI_Allreduce(MPI_IN_PLACE, &truncated, 1, MPI_INT, MPI_MAX, all);
    code |= MPI_Gather(&bytes, 1, MPI_INT, sizes, 1, MPI_INT, 0, all);
    for (int rank = 0; rank < w->size; rank++) starts[rank + 1] = starts[rank] + sizes[rank];
    out->truncated = truncated;
    out->n_events = starts[w->size] / (int)sizeof(Event);
    out->events = NEW_ARRAY(a, Event, out->n_events);
    code |= MPI_Gatherv(own->events, bytes, MPI_BYTE, out->events, sizes, starts, MPI_BYTE, 0, all);
    return code == MPI_SUCCESS
               ? STATUS_OK
               : FAIL(a->cx, STATUS_FAILED, NO_LOC, "MPI failed while gathering times");
}
