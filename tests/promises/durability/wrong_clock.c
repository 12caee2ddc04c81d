// Preloaded, this puts the wall clock of one process $CLOCK_ERROR seconds ahead.

#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    const char *error = getenv("CLOCK_ERROR");
    if (result == 0 && clock == CLOCK_REALTIME && error) time->tv_sec += atoll(error);
    return result;
}
