/* A status line on standard error, which is cleared before anything else is written.
 *
 * One process owns the terminal. If that one starts mpirun, rank 0 sends it the status and the
 * results along with its standard error, so that all three arrive in their order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether there is a terminal to show a status on. If so, it replaces stdout and stderr with
 * streams that first clear the line: call it before anything is printed. */
bool terminal_open(void);

/* Shows ASCII text; "" clears the line. What does not fit is dropped from a comma on. */
void terminal_status(const char *text);

/* Call it before starting mpirun, and hand the job's standard error to terminal_relay. */
void terminal_expect_relay(void);

/* Takes whole lines. */
void terminal_relay(const char *text, size_t length);
