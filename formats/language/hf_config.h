/* Describes a decoder from a Hugging Face config.json, as transformers reads it. */
#pragma once

#include "formats/language/decoder.h"
#include "formats/language/settings.h"

/* Fills all of `d` but its path and end tokens, in the arena of the settings. `context` is as for
 * hf_folder_import. */
Status hf_config_describe(Settings *config, int64_t context, Decoder *d);

/* Refuses what is left of the settings, but for those that do not change what a model computes. */
Status hf_config_finish(Settings *config);
