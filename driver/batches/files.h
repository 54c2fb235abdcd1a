/* The output files of a run over a data set, while they grow.
 *
 * DIR/.meshc holds a lock, the journal, and output number I as I.part, which becomes DIR/NAME.npy
 * once all are complete. The journal stays, so that a finished run is known as one. */
#pragma once

#include "driver/batches/reader.h"
#include "formats/journal.h"

typedef struct BatchFiles BatchFiles;

/* A crash of the host loses at most the batches that were finished within so long. */
enum { SYNC_SECONDS = 10 };

/* Makes the folder and locks it, for as long as `a`. Borrows `batching`. */
Status batch_files_open(Arena *a, const char *folder, const Batching *batching, BatchFiles **out);

/* Gets ready to append, after the `kept` batches of an earlier run that can be kept. Without
 * `resume` there are none. With it, other settings or other inputs for those batches are refused,
 * and nothing has then been changed. */
Status batch_files_start(BatchFiles *f, const Settings *settings, bool resume, Batches *batches,
                         int64_t *kept);

/* `outputs` have the batch's rows, without padding. */
Status batch_files_append(BatchFiles *f, const Batch *batch, const NamedTensors *outputs);

Status batch_files_sync(BatchFiles *f);

/* After the last batch. Writes the carried outputs, `state`, beside the others. */
Status batch_files_publish(BatchFiles *f, const NamedTensors *state);
