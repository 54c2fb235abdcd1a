/* The command line: one table of options, from which each command takes those that it names. */
#pragma once

#include "driver/check/compare.h"
#include "driver/generate/generate.h"
#include "driver/inputs.h"
#include "driver/option.h"
#include "driver/train/train.h"
#include "service/service.h"

/* What the user asked for. Zero stands for an option that was left out. */
typedef struct {
    const char *operand, *second_operand;
    bool help;

    LowerOptions lowering;
    const char *mesh, *save_mesh;
    InputSources inputs;

    const char *hostfile, *mpirun_args;
    int ranks_per_host, min_ranks;
    double peer_timeout;
    bool no_guess;

    int batch_size;
    RowRange rows;
    bool per_batch, resume, restart;

    const char *output_dir, *plan;
    int iterations;
    bool json, names;
    const char *html;
    const char *trace;
    const char *expect;
    Tolerance tolerance; /* Negative if left out. */
    StringVec passes;
    bool print_after_all, time_passes;
    TrainOptions training;
    const char *optimiser, *decay;
    const char *prompt_ids, *prompts;
    Prompt prompt; /* Starts as the default. */
    GeneratorOptions generator;
    bool ignore_end_tokens, is_generator;
    StringVec end_tokens;
    ServiceSettings service;
    const char *api, *text; /* The Python package reads the options that go to `text`. */
    int max_length;
    const char *tuning, *sizes, *configs, *save_dir, *object_dir, *compile_mode;
    StringVec specs;

    /* The same command in a form that mpirun cannot take for arguments of its own. */
    StringVec words;
} Args;

typedef struct {
    const char *name;
    const char *operand; /* How the help names one or two, in [] if optional; NULL if none. */
    const char *summary; /* NULL hides the command. */
    const char *options; /* Their names, with spaces between them. */
    Status (*run)(Ctx *cx, const Args *args);
    void (*more_help)(void); /* Optional. */
} Command;

/* The command of that name in cli/commands.def. Its file has the function `run`. */
#define DEFINE_COMMAND(word, ...)                                                                  \
    const Command word##_command = {.name = #word, .run = run, __VA_ARGS__}

#define DISTRIBUTION_OPTIONS "-n --threads --split --mesh --microbatches --fork --memory-limit "
#define SELECTION_OPTIONS "--output --grad --loss "
#define INPUT_OPTIONS "--input --inputs --random-inputs --dim --context "
#define GENERATION_OPTIONS                                                                         \
    "--max-tokens --temperature --top-k --top-p --min-p --repetition-penalty --presence-penalty "  \
    "--frequency-penalty --seed --end-token --ignore-end-tokens --draft --cache-tokens "
#define QUANTISATION_OPTIONS "--quantize --activations "
#define RANK_OPTIONS                                                                               \
    "-n --threads --split --mesh --fork --memory-limit --tuning --hostfile --ranks-per-host "      \
    "--mpirun-args --peer-timeout --save-mesh " QUANTISATION_OPTIONS
#define LOWERING_OPTIONS                                                                           \
    DISTRIBUTION_OPTIONS SELECTION_OPTIONS INPUT_OPTIONS QUANTISATION_OPTIONS "--then "
#define JOB_OPTIONS                                                                                \
    LOWERING_OPTIONS "--seed --tuning --hostfile --ranks-per-host --mpirun-args --peer-timeout "   \
                     "--save-mesh "

/* In the order of the help. */
Options command_options(Arena *a, const Command *command);

/* `arguments` follow the command's name, and end with NULL. */
Status parse_args(Ctx *cx, const Command *command, char **arguments, Args *out);

void print_command_help(const Command *command);
