/* A CUDA program that does what a replay_program says. It is in C because real programs launch a
 * kernel every few microseconds, and because virtual time cannot run Python. */
#pragma once
#include "replay.h"

/* Returns once `stop` or `error` is set. `find` gives a driver call's address, as dlsym does. */
__attribute__((visibility("default"))) void vcudaPlay(struct replay_program *program,
                                                      void *(*find)(const char *name));
