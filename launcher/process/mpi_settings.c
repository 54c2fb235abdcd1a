/* MPI's tool interface gives the settings. It runs in a child process, because it installs signal
 * handlers and fixes the settings for good, while the caller has yet to add its own. */
#include "launcher/process/mpi_settings.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.h"

#ifdef OPEN_MPI
const bool is_open_mpi = true;
const bool mpirun_fills_own_host_first = OMPI_MAJOR_VERSION < 5;
#else
const bool is_open_mpi = false;
const bool mpirun_fills_own_host_first = false;
#endif

/* All that `report` writes to its descriptor. The text is empty if the child fails. */
static char *ask_child(Arena *a, void (*report)(int to)) {
    Text answer = {.arena = a};
    text_put(&answer, "");
    int ends[2];
    if (!is_open_mpi || pipe2(ends, O_CLOEXEC) != 0) return answer.data;
    pid_t child = fork();
    if (child == 0) {
        /* mpirun or the rank will complain of the same things. */
        dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        report(ends[1]);
        _exit(0);
    }
    close(ends[1]);
    char piece[4096];
    for (ssize_t got; (got = read(ends[0], piece, sizeof piece)) > 0 || (got && errno == EINTR);)
        if (got > 0) text_append(&answer, piece, (size_t)got);
    close(ends[0]);
    if (child > 0) waitpid(child, NULL, 0);
    return answer.data;
}

enum { ENV_LIST, DELIMITER, PML, MTL, BTL, NO_OVERSUBSCRIBE, MAPPING, FIRST_BINDING };

static const char *const parameters[] = {
    [ENV_LIST] = "mca_base_env_list",
    [DELIMITER] = "mca_base_env_list_delimiter",
    [PML] = "pml",
    [MTL] = "mtl",
    [BTL] = "btl",
    [NO_OVERSUBSCRIBE] = "rmaps_base_no_oversubscribe",
    [MAPPING] = "rmaps_base_mapping_policy",
    [FIRST_BINDING] = "hwloc_base_binding_policy",
    "hwloc_base_bind_to_core",
    "hwloc_base_bind_to_socket",
    "hwloc_base_cpu_list",
    "hwloc_base_cpu_set",
    "rmaps_base_cpus_per_proc",
};

/* A number is written as its first byte, which is enough to tell whether it is set. */
static void report_parameters(int to) {
    /* Open MPI copies a string whole, whatever length it states. No variable is this long. */
    static _Alignas(int64_t) char value[1 << 20];
    int level;
    /* These parameters belong to no plug-in, and loading those is nearly all of the time. */
    setenv("OMPI_MCA_mca_base_component_path", "/dev/null", true);
    if (MPI_T_init_thread(MPI_THREAD_SINGLE, &level) != MPI_SUCCESS) return;
    for (int i = 0; i < COUNT_OF(parameters); i++) {
        int index, count;
        MPI_T_cvar_handle handle;
        memset(value, 0, 2 * sizeof(int64_t));
        if (MPI_T_cvar_get_index(parameters[i], &index) == MPI_SUCCESS &&
            MPI_T_cvar_handle_alloc(index, NULL, &handle, &count) == MPI_SUCCESS &&
            MPI_T_cvar_read(handle, value) == MPI_SUCCESS && count == 1 && value[0])
            strcpy(value, "1");
        dprintf(to, "%s\n", value);
    }
}

MpiSettings mpi_settings(Arena *a) {
    const char *values[COUNT_OF(parameters)];
    char *lines = ask_child(a, report_parameters);
    for (int i = 0; i < COUNT_OF(parameters); i++) values[i] = lines ? strsep(&lines, "\n") : "";
    bool binds = strcasestr(values[MAPPING], "pe=") || getenv("OMPI_MCA_orte_rankfile") ||
                 getenv("OMPI_MCA_rmaps_rank_file_path");
    for (int i = FIRST_BINDING; i < COUNT_OF(parameters); i++) binds |= *values[i] != '\0';
    return (MpiSettings){
        .env_list = values[ENV_LIST],
        .env_list_delimiter = *values[DELIMITER] ? values[DELIMITER] : ";",
        .pml = values[PML],
        .mtl = values[MTL],
        .btl = values[BTL],
        .chooses_binding = binds,
        .forbids_oversubscribing =
            *values[NO_OVERSUBSCRIBE] || strcasestr(values[MAPPING], "nooversubscribe"),
    };
}

bool selection_allows(const char *selection, const char *component) {
    bool is_named = false;
    for (const char *at = selection; *(at += strspn(at, "^, ")); at += strcspn(at, ", "))
        is_named |= strcspn(at, ", ") == strlen(component) && after_prefix(at, component);
    return is_named == selection_is_list(selection);
}

/* With its plug-ins loaded, the process has the very UCX that Open MPI would use. */
static void report_ucx(int to) {
    enum { FIELD_MAX_THREAD_LEVEL = 1, THREAD_MODE_MULTI = 2 }; /* As in UCX's ucp.h. */
    struct {
        uint64_t field_mask;
        int max_thread_level;
    } attributes = {FIELD_MAX_THREAD_LEVEL, THREAD_MODE_MULTI};
    int level, (*query)(void *);
    if (MPI_T_init_thread(MPI_THREAD_SINGLE, &level) != MPI_SUCCESS) return;
    *(void **)&query = dlsym(RTLD_DEFAULT, "ucp_lib_query");
    if (query && query(&attributes) == 0 && attributes.max_thread_level < THREAD_MODE_MULTI)
        dprintf(to, "no threads");
}

bool ucx_lacks_threads(Arena *a) { return *ask_child(a, report_ucx) != '\0'; }
