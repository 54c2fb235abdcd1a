#include "api/modes.h"

ThreadModes modes_set_aside(void) {
    /* The C library keeps this locale ready, so asking for it cannot fail. */
    ThreadModes modes = {uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0))};
    fegetenv(&modes.arithmetic);
    fesetenv(FE_DFL_ENV);
    return modes;
}

void modes_restore(const ThreadModes *modes) {
    fesetenv(&modes->arithmetic);
    freelocale(uselocale(modes->locale));
}
