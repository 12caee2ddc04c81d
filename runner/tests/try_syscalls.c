/* Loads the seccomp filter on stdin, makes the calls that follow it, and prints each one's errno.
 * The filter must answer every call with an errno, so that none is carried out. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX 4096

int main(void) {
    static struct sock_filter code[MAX];
    struct sock_fprog program = {0, code};
    struct call {
        long number, first, second, error;
    } *calls = mmap(0, MAX * sizeof *calls, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int count = 0;

    if (scanf("%hu", &program.len) != 1 || program.len > MAX) return 1;
    for (struct sock_filter *f = code; f < code + program.len; f++) {
        if (scanf("%hu %hhu %hhu %u", &f->code, &f->jt, &f->jf, &f->k) != 4) return 1;
        if (BPF_CLASS(f->code) == BPF_RET && (f->k & SECCOMP_RET_ACTION_FULL) != SECCOMP_RET_ERRNO) return 1;
    }
    for (struct call *c = calls; count < MAX && scanf("%ld %ld %ld", &c->number, &c->first, &c->second) == 3; c++)
        count++;

    if (fork() == 0) {
        if (prctl(PR_SET_DUMPABLE, 0) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
            _exit(1);
        for (struct call *c = calls; c < calls + count; c++)
            c->error = syscall(c->number, c->first, c->second, 0L, 0L, 0L, 0L) == -1 ? errno : 0;
        __builtin_trap(); /* exit is refused too */
    }
    wait(0);
    for (struct call *c = calls; c < calls + count; c++) printf("%ld %ld\n", c->number, c->error);
    return 0;
}
