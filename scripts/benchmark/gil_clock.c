/* Preloaded into CPython, this adds up the CPU time that threads spend holding the GIL.
 *
 * A thread signals the GIL's `switch_cond` as it takes it, and `cond` as it drops it. Those lie a
 * fixed distance apart. The sum, in nanoseconds, is in the eight bytes of the file $GIL_CLOCK.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

struct gil { pthread_cond_t cond; pthread_mutex_t mutex; pthread_cond_t switch_cond; };

static int (*signal_for_real)(pthread_cond_t *);
static long *total;
static __thread pthread_cond_t *last;
static __thread long last_time;

__attribute__((constructor)) static void start(void) {
    int file = open(getenv("GIL_CLOCK"), O_RDWR | O_CLOEXEC);
    total = mmap(NULL, sizeof *total, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    signal_for_real = dlsym(RTLD_NEXT, "pthread_cond_signal");
}

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

int pthread_cond_signal(pthread_cond_t *cond) {
    if (last == &((struct gil *)cond)->switch_cond) {
        __atomic_fetch_add(total, now() - last_time, __ATOMIC_RELAXED);
        last = NULL;
        return signal_for_real(cond);
    }
    int result = signal_for_real(cond);
    last = cond;
    last_time = now();
    return result;
}
