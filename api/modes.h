/* The settings of a caller's thread that would change what the library does. */
#pragma once

#include <fenv.h>
#include <locale.h>

typedef struct {
    locale_t locale;
    fenv_t arithmetic;
} ThreadModes;

/* Gives this thread the defaults. A decimal comma would garble the IR's text, and a solver's traps
 * would fire on the infinities of masks. OpenMP's threads take their arithmetic from this one. */
ThreadModes modes_set_aside(void);

void modes_restore(const ThreadModes *modes);
