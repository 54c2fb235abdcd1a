/* Tells builds of meshc apart, also between releases. */
#pragma once

extern const char this_build[]; /* "0.2.0 (sources 5f2c9be01a7d)". */
