/* Pins tie a service to the model that it first loaded. They are a list of the model's files with
 * digests of their contents, kept in the memory of the service's process. Rank 0 fills the list
 * when the ranks first start, and checks it when they start again. */
#pragma once

#include "base/files/data_file.h"
#include "ir/ir.h"

/* For the service, before it has threads. Makes an empty list, and names it in the environment
 * that the ranks inherit. */
Status pins_create(Ctx *cx);

/* A log for the model's files if this process is to pin them, or else NULL. */
FileLog *pins_log(Arena *a);

/* On rank 0, once the files have been read under `log`. Refuses a model other than the first. */
Status pins_check(Arena *a, const FileLog *log, const Module *source);

/* Appends the pinned files, and those that the model was compiled from. Any thread may call it. */
Status pins_paths(Arena *a, StringVec *out);
