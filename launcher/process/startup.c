#include "launcher/process/startup.h"

#include <errno.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <mpi.h>
#include <omp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launcher/process/host.h"
#include "launcher/process/leftovers.h"
#include "launcher/process/mpirun.h"
#include "launcher/process/teardown.h"
#include "launcher/process/time_limit.h"
#include "launcher/process/transport.h"

/* No rank can answer another while MPI starts or ends, which gets this much beyond the timeout. */
enum { MPI_ALLOWANCE_SECONDS = 10 };

/* There is one of each in a process, as there is one MPI. */
static StartOptions settings;
static Arena worlds_arena;

static void bind_to(const cpu_set_t *set) {
    if (CPU_COUNT(set)) sched_setaffinity(0, sizeof *set, set);
}

static void report(const char *message) {
    Ctx cx;
    ctx_init(&cx);
    ctx_fail(&cx, STATUS_FAILED, NO_LOC, "%s", message);
    settings.report(&cx);
}

/* The rank that speaks must not be killed first. */
static void on_silence(const char *message, bool speaks) {
    leftovers_remove();
    if (speaks) report(message);
    ensure_teardown();
    if (!speaks) sleep(TEARDOWN_SECONDS - 1);
    MPI_Abort(MPI_COMM_WORLD, STATUS_FAILED);
}

/* The ranks cannot confer. So rank 0 speaks, and each of the next two only if it is still there. */
static void on_mpi_stuck(void *call) {
    Task task = launcher_task();
    sleep(3 * (unsigned)min_i64(task.rank, 2));
    char host[HOST_NAME_MAX + 1] = "", message[512];
    gethostname(host, HOST_NAME_MAX);
    snprintf(message, sizeof message,
             "a rank has been silent for %g s while rank %d on host %s waited in %s; check the "
             "hosts and their network, or raise the peer timeout",
             settings.peer_timeout + MPI_ALLOWANCE_SECONDS, task.rank, host, (const char *)call);
    report(message);
    ensure_teardown();
    _exit(STATUS_FAILED);
}

static TimeLimit limit_on(const char *call) {
    return (TimeLimit){settings.peer_timeout + MPI_ALLOWANCE_SECONDS, on_mpi_stuck, (void *)call};
}

typedef struct {
    World *world;
    int size, thread_level;
} Joining;

/* MPI_COMM_WORLD keeps its fatal error handler here: a job that cannot start has nothing to save.
 */
static Status start_mpi(Ctx *cx, void *joining) {
    const Joining *j = joining;
    int size = j->size, provided, seen;
    MPI_Init_thread(NULL, NULL, j->thread_level, &provided);
    MPI_Comm_size(MPI_COMM_WORLD, &seen);
    if (seen != size)
        return REFUSE(cx, NO_LOC,
                      "the launcher started %d tasks, but MPI sees %d; use the mpirun of the MPI "
                      "that meshc was built with, or srun --mpi=pmix",
                      size, seen);
    worlds_arena = (Arena){.cx = cx};
    return world_open(&worlds_arena, MPI_Comm_c2f(MPI_COMM_WORLD),
                      &(WorldOptions){settings.peer_timeout, on_silence}, j->world);
}

static Status join_job(Ctx *cx, Task task, const MpiSettings *mpi, World *w) {
    Joining joining = {
        .world = w, .size = task.size, .thread_level = choose_transport(cx, task, mpi)};
    TimeLimit limit = limit_on("MPI_Init");
    time_limit_start(&limit);
    Status status = ctx_guard(cx, start_mpi, &joining);
    time_limit_lift(&limit);
    if (status == STATUS_OK && !w->watch && w->rank == 0)
        ctx_notice(cx, "this MPI lacks MPI_THREAD_MULTIPLE, so a silent rank will go unnoticed");
    return status;
}

static void start_openmp(Arena *a, bool oversubscribed) {
    /* By default an idle thread spins for 200 ms, on a core that another one needs. */
    if (oversubscribed && !getenv("OMP_WAIT_POLICY")) setenv("KMP_BLOCKTIME", "0", false);
    omp_set_dynamic(false);
    /* That started libomp, whose guard against a second copy of itself would outlive a kill. */
    shm_unlink(arena_printf(a, "/__KMP_REGISTERED_LIB_%d_%d", (int)getpid(), (int)getuid()));
}

static Status enter_folder(Ctx *cx, const World *w) {
    const char *folder = getenv(FOLDER_MARK);
    if (!folder || chdir(folder) == 0 || w->rank != 0) return STATUS_OK;
    return REFUSE(cx, FILE_LOC(folder), "rank 0 cannot enter the working directory: %s",
                  strerror(errno));
}

/* MPICH's ranks would outlive a daemon that is killed. Open MPI's notice by themselves, and may
 * have been started by a thread that ends early, which would count as the parent's death. */
static void end_with_launcher(void) {
    if (!is_open_mpi && getenv(LAUNCHED_MARK)) prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* Pages come from other nodes once this one is full. A policy that the user has set stays. */
static void prefer_memory_of(int node) {
    enum { BITS = CHAR_BIT * sizeof(long), MAX_NODES = 1024 };
    unsigned long nodes[MAX_NODES / BITS] = {0};
    int policy = MPOL_DEFAULT;
    if (node < 0 || node >= MAX_NODES) return;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L) != 0 || policy != MPOL_DEFAULT)
        return;
    nodes[node / BITS] = 1UL << node % BITS;
    syscall(SYS_set_mempolicy, (long)MPOL_PREFERRED, nodes, MAX_NODES + 1L);
}

Status world_start(Ctx *cx, const StartOptions *options, World *w, Share *share) {
    settings = *options;
    if (settings.peer_timeout <= 0) settings.peer_timeout = DEFAULT_PEER_TIMEOUT;
    *w = (World){.size = 1};
    Arena *a = &cx->arena;
    Task task = launcher_task();
    MpiSettings mpi = task.size ? mpi_settings(a) : (MpiSettings){0};
    /* Unasked, Open MPI binds a rank to one core or socket, which would starve its threads. */
    bool widen = task.size && getenv("OMPI_MCA_orte_bound_at_launch") && !mpi.chooses_binding;
    if (widen) {
        cpu_set_t launchers = host_affinity(getppid());
        bind_to(&launchers);
    }
    end_with_launcher();
    if (task.size > 1) TRY(join_job(cx, task, &mpi, w));

    *share = share_of_host(a, w, options->threads, widen || getenv(UNBOUND_MARK));
    return world_agree(cx, w, enter_folder(cx, w));
}

void world_take_share(Arena *a, const World *w, const Share *share) {
    if (!w->oversubscribed) {
        const cpu_set_t before = host_affinity(0);
        bind_to(&share->slice);
        if (CPU_COUNT(&share->slice) && !CPU_EQUAL(&before, &share->slice))
            prefer_memory_of(share->node);
    }
    start_openmp(a, w->oversubscribed);
}

void world_stop(Ctx *cx, World *w) {
    int started;
    MPI_Initialized(&started);
    if (!started) return;
    if (world_close(cx, w) != STATUS_OK) on_silence(cx->message, true);
    arena_reset(&worlds_arena);
    TimeLimit limit = limit_on("MPI_Finalize");
    time_limit_start(&limit);
    MPI_Finalize();
    time_limit_lift(&limit);
}

void world_abort(const World *w, Status status) {
    if (w->size == 1) return;
    leftovers_remove();
    ensure_teardown();
    MPI_Abort(MPI_COMM_WORLD, (int)status);
}

/* LeakSanitizer asks this, in builds that have it. Open MPI leaks, so only lone ranks are checked.
 */
// NOLINTNEXTLINE(bugprone-reserved-identifier)
__attribute__((visibility("default"))) int __lsan_is_turned_off(void);
int __lsan_is_turned_off(void) { return launcher_task().size > 1; }
