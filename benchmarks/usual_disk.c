/* Loaded with LD_PRELOAD, this makes every sync take a millisecond longer, as it does on a usual cloud disk. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int sync_after_a_pause(long call, int descriptor) {
    const struct timespec pause = {.tv_nsec = 1000000};
    nanosleep(&pause, NULL);
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return sync_after_a_pause(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return sync_after_a_pause(SYS_fdatasync, descriptor); }
