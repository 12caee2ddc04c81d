/* kill_at N PROGRAM ARG...: kills the program just before its main thread changes or flushes a file for the Nth time.
   Exits with 99 if it did that, and else as the program did. Before each of the earlier changes it runs the shell
   command in $MEANWHILE, with that change's number in $POINT and the program's process id in $TRACED. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int changes_a_file(long number) {
    switch (number) {
#ifdef SYS_rename
    case SYS_rename:
    case SYS_unlink:
#endif
    case SYS_renameat:
    case SYS_renameat2:
    case SYS_unlinkat:
    case SYS_mkdirat:
    case SYS_symlinkat:
    case SYS_fchmod:
    case SYS_utimensat:
    case SYS_fsync:
    case SYS_syncfs:
        return 1;
    }
    return 0;
}

static void set_number(const char *name, int value) {
    char number[16];
    snprintf(number, sizeof number, "%d", value);
    setenv(name, number, 1);
}

static void run_meanwhile(int point) {
    set_number("POINT", point);
    if (getenv("MEANWHILE") && system(getenv("MEANWHILE")) == -1) exit(126);
}

int main(int count, char **words) {
    (void)count;
    int last = atoi(words[1]), point = 0, status, signal = 0;
    pid_t child = fork();
    if (child == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execv(words[2], words + 2);
        _exit(127);
    }
    set_number("TRACED", child);
    waitpid(child, &status, 0);
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
    while (ptrace(PTRACE_SYSCALL, child, 0, signal) == 0 && waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        signal = WSTOPSIG(status) == (SIGTRAP | 0x80) ? 0 : WSTOPSIG(status);
        struct __ptrace_syscall_info call;
        if (signal == 0 && ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call) > 0 &&
            call.op == PTRACE_SYSCALL_INFO_ENTRY && changes_a_file(call.entry.nr)) {
            if (++point != last) {
                run_meanwhile(point);
                continue;
            }
            kill(child, SIGKILL);
            waitpid(child, &status, 0);
            return 99;
        }
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : 126;
}
