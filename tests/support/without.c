/* without FEATURE[,FEATURE...] PROGRAM ARG...: runs PROGRAM as on a host that lacks something.
 *
 *   namespaces  as Docker's default seccomp profile, which also forbids kcmp
 *   landlock    as a kernel that has it turned off
 *   listener    as under a supervisor that holds the one seccomp listener
 *   proc        as where a new /proc would show what the container hides
 *   setuid      as root in a container with every capability dropped
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void check(long result, const char *step) {
    if (result) perror(step), exit(126);
}

/* The call fails if that argument has any of `bits`, or with no bits, always. */
static void refuse(long number, int argument, unsigned bits, int error) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * argument),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, bits ? 1 : 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "no_new_privs");
    check(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program, 0, 0, 0), "seccomp");
}

int main(int argc, char **argv) {
    if (argc < 3) return 126;
    if (strstr(argv[1], "namespaces")) {
        refuse(SYS_clone, 0, CLONE_NEWUSER, EPERM);
        refuse(SYS_unshare, 0, CLONE_NEWUSER | CLONE_NEWNS, EPERM);
        refuse(SYS_kcmp, 0, 0, EPERM);
    }
    if (strstr(argv[1], "landlock")) refuse(SYS_landlock_create_ruleset, 0, 0, EOPNOTSUPP);
    if (strstr(argv[1], "listener")) refuse(SYS_seccomp, 1, SECCOMP_FILTER_FLAG_NEW_LISTENER, EBUSY);
    if (strstr(argv[1], "setuid")) refuse(SYS_setgroups, 0, 0, EPERM);
    if (strstr(argv[1], "proc")) {
        /* Only root can, and only in a mount namespace of its own. */
        check(unshare(CLONE_NEWNS), "unshare");
        check(mount(0, "/", 0, MS_REC | MS_PRIVATE, 0), "make mounts private");
        check(mount("/dev/null", "/proc/cmdline", 0, MS_BIND, 0), "hide a file in /proc");
    }
    execvp(argv[2], argv + 2);
    check(-1, argv[2]);
}
