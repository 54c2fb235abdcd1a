#include "base/size.h"

#include <ctype.h>
#include <math.h>

#include "base/text.h"

bool parse_size(const char *text, int64_t *bytes) {
    static const char units[] = "KMGT";
    char *end;
    double size = parse_float(text, &end, false);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        size = ldexp(size, 10 * (int)(unit - units + 1));
        end += end[1] == 'i' ? 2 : 1;
    }
    if (toupper((unsigned char)*end) == 'B') end++;
    if (*end || !(size >= 1 && size < 0x1p62)) return false;
    *bytes = (int64_t)size;
    return true;
}
