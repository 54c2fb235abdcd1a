/* What a lowering depends on besides the program: the user's request, the shapes of one run, and
 * the placement that the compiler has decided on. */
#pragma once

#include "lowering/state/file_tiles.h"
#include "lowering/state/resident.h"
#include "mesh/config.h"

/* How many ways the ranks are divided by each kind of parallelism. */
typedef struct {
    int pipeline, tensor, data, spatial;
} Strategy;

/* In a request: all the ranks that the other factors leave. */
enum { STRATEGY_REST = -1 };

static inline Strategy unsplit_strategy(void) {
    return (Strategy){.pipeline = 1, .tensor = 1, .data = 1, .spatial = 1};
}

/* All zero: the compiler chooses. */
static inline bool strategy_is_auto(Strategy s) { return s.pipeline == 0; }

/* Reads "auto", "tensor" or "pipeline=2,tensor=3". Factors that are not named are 1. */
Status strategy_parse(Ctx *cx, const char *text, Strategy *out);

/* Reads back through strategy_parse. */
const char *strategy_text(Arena *a, Strategy s);

/* What becomes of the gradients. In the last two cases `grad` holds exact names of weights. */
typedef enum {
    GRADIENTS_RETURNED, /* As further outputs. */
    GRADIENTS_KEPT,     /* Each stays beside its weight, for an optimiser. */
    GRADIENTS_SKIPPED,  /* None is computed, but the weights can be changed between runs. */
} GradientUse;

typedef struct {
    const char *name;
    int64_t size;
} DimBinding;

typedef VEC(DimBinding) DimBindings;

/* The request. Nothing changes it once a model has it: a variant is a new request. */
typedef struct {
    int n_ranks; /* 0: as many as the meshes need, or a full product in `split`, else 1. */
    int threads; /* Of every rank, for the cost model. Read it through rank_threads. */
    Strategy split;
    /* NULL without a mesh file, except in a job, which adds what it finds of its hosts. */
    const MeshConfig *config;
    /* By rank: the shares of another lowering, which then only memory limits change. Empty: they
     * follow from the ranks' speeds. */
    IntVec shares;
    int microbatches; /* 0: the compiler chooses. */
    bool no_auto_fork;
    bool fork_is_stated;  /* So it wins over a plan's. */
    int64_t memory_limit; /* Bytes per rank; 0 for none. */
    int64_t host_memory;  /* In a job: rank 0's part of its host's. */
    bool overcommits;     /* A rank whose own part is less may take that much too. */
    bool ignores_memory;  /* No limit holds, whoever states it. */
    StringVec outputs;    /* Globs of value names. Empty: the model's outputs. */
    StringVec grad;       /* Globs of the inputs and weights whose gradients are wanted. */
    const char *loss;     /* The value whose sum they are gradients of. NULL: the first output. */
    GradientUse gradient_use;
    int moments;     /* Further copies that an optimiser keeps of each weight with a gradient. */
    int context;     /* The most tokens in a language model's sequence. 0: its own limit. */
    StringVec then;  /* Files whose graphs are appended to the model's when it is opened. */
    StringVec carry; /* Rules OUT=IN, from which a model fills in `resident.carried`. */
    Resident resident;
    FileTiling files;
    const char *quantize;    /* The block format for products' float weights; NULL for none. */
    const char *activations; /* "int8" or "f32"; NULL leaves that to each quantised weight. */
    double nudge;            /* See lowering/fuse/nudge_rounding.c. */
    int64_t seed;            /* Of random ops. It has no say in the lowering. */
    bool cuts_at_slices;     /* Also at those whose size is fixed unless they are clamped. */
    DimBindings dims;
    bool guess_dims; /* Give unbound dimensions a size, with a notice, instead of refusing. */
} LowerOptions;

/* The request's, else the configuration's, else 1. */
int rank_threads(const LowerOptions *o, int rank);

/* The lesser of the request's and the configuration's; 0 if neither states one. */
int64_t stated_memory_limit(const LowerOptions *o, int rank);

/* That, else in a job the rank's part of its host's memory; 0 for none. */
int64_t rank_memory_limit(const LowerOptions *o, int rank);

/* Whether the user has stated one for any rank. */
bool states_memory_limit(const LowerOptions *o);

/* Of one run. The two lists must agree. An input here has a static type with the element type that
 * the model declares; its data is optional, and is looked at only if it decides a shape. An input
 * with a default that is not here becomes a constant. */
typedef struct {
    NamedTensors inputs;
    DimBindings dims;
} Shapes;

/* Where a pipeline's stages end: the bytes of large weights that lie before each cut. */
typedef struct {
    int64_t *at;
    int n;
} Cuts;

/* What the compiler decides; a field that is zero is still open. Handing the split, the shares
 * and the cuts to a lowering for other shapes keeps every weight on its rank. */
typedef struct {
    Strategy split;
    int microbatches;
    Cuts cuts;
    IntVec shares; /* By rank, if the ranks differ; see lowering/cost/shares.h. */
} Placement;

/* The fewest ranks that the program's and the options' meshes, assignment and split need. */
int ranks_needed(const Module *source, const LowerOptions *options);

static inline int rank_count(const Module *source, const LowerOptions *options) {
    return options->n_ranks ? options->n_ranks : ranks_needed(source, options);
}

/* The product of the factors that have a number. */
int strategy_ranks(Strategy s);

/* Whether the program or the configuration has meshes, so that `split` makes none. */
bool has_given_meshes(const Module *source, const LowerOptions *options);

/* Whether neither -n, nor meshes, an assignment or a full product in `split` give their number. */
bool rank_count_is_open(const Module *source, const LowerOptions *options);

/* Gives a notice if the configuration lists hosts, but not for all of these ranks. */
void note_unlisted_ranks(Ctx *cx, const MeshConfig *config, int n_ranks);
