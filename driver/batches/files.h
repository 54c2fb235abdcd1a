/* The output files of a run over a data set, while they grow (driver/batches/folder.h). */
#pragma once

#include "driver/batches/reader.h"
#include "formats/journal.h"

typedef struct BatchFiles BatchFiles;

/* A crash of the host loses at most the batches that were finished within so long. */
enum { SYNC_SECONDS = 10 };

/* What becomes of the finished batches of an earlier run that has not ended. */
typedef enum { EARLIER_REFUSED, EARLIER_RESUMED, EARLIER_DISCARDED } EarlierWork;

/* Makes the folder and locks it, for as long as `a`. Borrows `batching`. */
Status batch_files_open(Arena *a, const char *folder, const Batching *batching, EarlierWork earlier,
                        BatchFiles **out);

/* Gets ready to append, after the `kept` batches of an earlier run that is resumed. Other settings
 * or other inputs for those batches are refused, and nothing has then been changed. */
Status batch_files_start(BatchFiles *f, const Settings *settings, Batches *batches, int64_t *kept);

/* Whether another version of meshc began the run. It may compute other values, so the last batch
 * that is kept must run again, and be confirmed before any is appended. */
bool batch_files_need_confirming(const BatchFiles *f);
Status batch_files_confirm(const BatchFiles *f, const Batch *batch, const NamedTensors *outputs);

/* The file in which that output grows. */
const char *batch_files_part(const BatchFiles *f, int output);

/* `outputs` have the batch's rows, without padding. Those without data have been written in tiles.
 */
Status batch_files_append(BatchFiles *f, const Batch *batch, const NamedTensors *outputs);

Status batch_files_sync(BatchFiles *f);

/* After the last batch. Writes the carried outputs, `state`, beside the others. */
Status batch_files_publish(BatchFiles *f, const NamedTensors *state);
