#include "cli/commands/text.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <unistd.h>

#include "launcher/process/mpirun.h"
#include "launcher/process/startup.h"

#define TEXT_PROGRAM "meshc-text"

Status run_in_python(Ctx *cx, const Args *args) {
    Arena *a = &cx->arena;
    if (launcher_task().size > 1)
        return USAGE(cx, "text is handled by one process, which starts the ranks; leave mpirun or "
                         "srun out, and give -n");
    StringVec words = {0};
    PUSH(a, &words, TEXT_PROGRAM);
    for (int i = 0; i < args->words.n; i++) {
        const char *word = args->words.at[i];
        if (after_prefix(word, "--max-body="))
            word = arena_printf(a, "--max-body=%" PRId64, args->service.max_body);
        if (!after_prefix(word, "--api=")) PUSH(a, &words, word);
    }
    PUSH(a, &words, NULL);

    /* pip puts it beside this program. One from a Debian package finds it on the PATH. */
    const char *own = NULL;
    TRY(own_program(a, &own));
    execv(arena_printf(a, "%s/" TEXT_PROGRAM, dirname(arena_strdup(a, own))),
          (char *const *)words.at);
    execvp(TEXT_PROGRAM, (char *const *)words.at);
    return USAGE(cx,
                 "text needs meshc's Python package with the extra \"text\" (" TEXT_PROGRAM
                 ": %s); in meshc's sources, run: pip install '.[text]'",
                 strerror(errno));
}
