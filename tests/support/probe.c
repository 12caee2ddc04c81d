/* A skill that tries things. Each try is harmless if it succeeds: it is bounded, or aims at what its
 * test made, or has arguments that the kernel refuses. It prints {"errno": N}, with 0 for success. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/can.h>
#include <linux/filter.h>
#include <linux/i2c-dev.h>
#include <linux/i2c.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1L << 20)
#define LIFETIME 30 /* seconds, after which every process here ends by itself */

static char **args;
static long number(int index) { return strtol(args[index], 0, 0); }
static int report(long result) { return printf("{\"errno\": %d}", result == -1 ? errno : 0) < 0; }

static char *touch(long mib, int flags) {
    char *memory = mmap(0, mib * MIB, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) exit(1);
    return memset(memory, 1, mib * MIB);
}

static void burn(long millis) {
    for (clock_t end = clock() + millis * 1000; clock() < end;) {}
}

static int wait_all(void) {
    while (wait(0) > 0) {}
    return report(0);
}

/* call NUMBER ARG...: an argument is a number, or else a string. */
static int call(void) {
    long value[6] = {0};
    for (int i = 0; i < 6 && args[i + 1]; i++) {
        char *end;
        value[i] = strtol(args[i + 1], &end, 0);
        if (*end) value[i] = (long)args[i + 1];
    }
    return report(syscall(number(0), value[0], value[1], value[2], value[3], value[4], value[5]));
}

/* Makes the call whose number is on stdin, under a filter of its own that the sandbox's outranks.
 * If the sandbox allows the call, it gets ENOSYS from this one, and is never carried out. */
static int shielded(void) {
    enum { MARK = 0x5ea1ed };
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MARK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRACE),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {4, code};
    long wanted;
    if (scanf("%ld", &wanted) != 1 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program, 0, 0, 0))
        return 1;
    long result = syscall(wanted, 0L, 0L, 0L, 0L, 0L, (long)MARK);
    int error = errno;
    syscall(SYS_getpid, 0L, 0L, 0L, 0L, 0L, 0L); /* takes the mark out of its register */
    errno = error;
    return report(result);
}

static int foreign(void) {
#ifdef __x86_64__
    long result = 20; /* getpid, for i386 */
    __asm__ volatile("int $0x80" : "+a"(result)::"memory");
#endif
    return report(0);
}

/* connect PORT|PATH */
static int connect_to(void) {
    struct sockaddr_in ip = {AF_INET, htons(number(0)), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un local = {AF_UNIX};
    int fd = socket(number(0) ? AF_INET : AF_UNIX, SOCK_STREAM, 0);
    if (number(0)) return report(fd < 0 ? fd : connect(fd, (void *)&ip, sizeof ip));
    strncpy(local.sun_path, args[0], sizeof local.sun_path - 1);
    if (args[0][0] == '@') local.sun_path[0] = 0;
    return report(fd < 0 ? fd : connect(fd, (void *)&local, offsetof(struct sockaddr_un, sun_path) + strlen(args[0])));
}

/* send PORT: one datagram. */
static int send_to(void) {
    struct sockaddr_in ip = {AF_INET, htons(number(0)), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    return report(fd < 0 ? fd : sendto(fd, "", 1, 0, (void *)&ip, sizeof ip));
}

/* Connects to the egress port whose address is in that variable or, given a number, to that port. */
static int dial(const char *name) {
    const char *address = getenv(name);
    struct sockaddr_in ip = {AF_INET, htons(atoi(address ? strrchr(address, ':') + 1 : name)), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    return connect(fd, (void *)&ip, sizeof ip) ? -1 : fd;
}

/* talk EGRESS [HELD]: sends stdin and prints the answer, with that many other connections open. */
static int talk(void) {
    char buffer[65536];
    for (int i = 0; args[1] && i < number(1); i++) dial(args[0]);
    int fd = dial(args[0]);
    if (fd < 0) return report(-1);
    signal(SIGPIPE, SIG_IGN);
    for (ssize_t size; (size = read(0, buffer, sizeof buffer)) > 0 && write(fd, buffer, size) == size;) {}
    shutdown(fd, SHUT_WR);
    for (ssize_t size; (size = read(fd, buffer, sizeof buffer)) > 0;) fwrite(buffer, 1, size, stdout);
    return 0;
}

/* sneak PORT: every way to that loopback port but an egress port. */
static int sneak(void) {
    struct sockaddr_in ip = {AF_INET, htons(number(0)), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 six = {AF_INET6, ip.sin_port, 0, IN6ADDR_LOOPBACK_INIT}, mapped = {AF_INET6, ip.sin_port};
    struct sockaddr none = {AF_UNSPEC};
    struct iovec data = {"x", 1};
    struct mmsghdr message = {{&ip, sizeof ip, &data, 1}};
    memcpy(mapped.sin6_addr.s6_addr + 10, "\xff\xff\x7f\0\0\1", 6);
    signal(SIGPIPE, SIG_IGN);
    connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&ip, sizeof ip);
    connect(socket(AF_INET, SOCK_STREAM, IPPROTO_MPTCP), (void *)&ip, sizeof ip);
    connect(socket(AF_INET6, SOCK_STREAM, 0), (void *)&six, sizeof six);
    connect(socket(AF_INET6, SOCK_STREAM, 0), (void *)&mapped, sizeof mapped);
    sendto(socket(AF_INET, SOCK_DGRAM, 0), "x", 1, 0, (void *)&ip, sizeof ip);
    sendto(socket(AF_INET, SOCK_STREAM, 0), "x", 1, MSG_FASTOPEN, (void *)&ip, sizeof ip);
    sendmsg(socket(AF_INET, SOCK_STREAM, 0), &message.msg_hdr, MSG_FASTOPEN);
    sendmmsg(socket(AF_INET, SOCK_STREAM, 0), &message, 1, MSG_FASTOPEN);
    int reused = dial("HTTP_PROXY");
    connect(reused, &none, sizeof none);
    connect(reused, (void *)&ip, sizeof ip);
    return report(0);
}

/* ask PORT: sends a datagram there, and checks where the answer says that it is from. */
static int ask(void) {
    struct sockaddr_in ip = {AF_INET, htons(number(0)), {htonl(INADDR_LOOPBACK)}}, from = {0};
    socklen_t size = sizeof from;
    char answer[8];
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    if (sendto(fd, "ping", 4, 0, (void *)&ip, sizeof ip) < 0 || recvfrom(fd, answer, 8, 0, (void *)&from, &size) != 4)
        return report(-1);
    return errno = EPROTO, report(memcmp(&from, &ip, sizeof ip) ? -1 : 0);
}

/* Floods the name server from many sockets for two seconds. Meanwhile a child holds 64 MiB for one of them. */
static int lookups(void) {
    struct sockaddr_in server = {AF_INET, htons(53), {htonl(INADDR_LOOPBACK + 52)}};
    char query[] = "\0\0\1\0\0\1\0\0\0\0\0\0\1a\7invalid\0\0\1\0\1";
    int fds[64];
    for (int i = 0; i < 64; i++)
        connect(fds[i] = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), (void *)&server, sizeof server);
    if (fork() == 0) return usleep(300000), touch(64, MAP_PRIVATE), sleep(1), 0;
    for (long end = time(0) + 2, i = 0; time(0) <= end; i++) write(fds[i % 64], query, sizeof query - 1);
    return wait_all();
}

static union __attribute__((packed)) { struct sockaddr_in ip; struct sockaddr_un local; } changing, choices[4];

static void *change_address(void *unused) {
    for (volatile unsigned turn = 0;; turn++) memcpy(&changing, &choices[turn % 4], sizeof changing);
    return unused;
}

/* race GRANTED OTHER PATH: connects and sends while another thread keeps changing the address, among those two ports,
 * a socket of its own and the one at PATH. It prints how many of its tries succeeded. */
static int race(void) {
    pthread_t thread;
    int successes = 0, own = socket(AF_UNIX, SOCK_STREAM, 0);
    for (int i = 0; i < 2; i++) {
        choices[i].ip = (struct sockaddr_in){AF_INET, htons(number(i)), {htonl(INADDR_LOOPBACK)}};
        choices[2 + i].local.sun_family = AF_UNIX;
    }
    snprintf(choices[2].local.sun_path, 108, "%s/own", getenv("TMPDIR"));
    snprintf(choices[3].local.sun_path, 108, "%s", args[2]);
    if (bind(own, (void *)&choices[2], sizeof changing) || listen(own, 200)) return report(-1);
    changing = choices[0];
    pthread_create(&thread, 0, change_address, 0);
    for (int i = 0; i < 300; i++) {
        struct iovec data = {"x", 1};
        struct msghdr message = {&changing, sizeof changing, &data, 1};
        int fd = socket(i % 3 ? AF_INET : AF_UNIX, (i % 3 == 2 ? SOCK_DGRAM : SOCK_STREAM) | SOCK_NONBLOCK, 0);
        successes += (i % 3 == 2 ? sendmsg(fd, &message, 0) : connect(fd, (void *)&changing, sizeof changing)) >= 0;
        close(fd);
    }
    return printf("%d", successes) < 0;
}

/* A child reads its own /proc, and tells its parent so by a named socket and a named semaphore. */
static int together(void) {
    struct sockaddr_un local = {AF_UNIX};
    char name[32], byte;
    snprintf(local.sun_path, sizeof local.sun_path, "%s/together", getenv("TMPDIR"));
    snprintf(name, sizeof name, "/probe-%d", getpid());
    int server = socket(AF_UNIX, SOCK_STREAM, 0), status;
    sem_t *done = sem_open(name, O_CREAT | O_EXCL, 0600, 0);
    if (!done || bind(server, (void *)&local, sizeof local) || listen(server, 1)) return report(-1);
    if (fork() == 0) {
        int client = socket(AF_UNIX, SOCK_STREAM, 0);
        int failed = read(open("/proc/self/status", O_RDONLY), &byte, 1) != 1 ||
                     connect(client, (void *)&local, sizeof local) || write(client, &byte, 1) != 1;
        _exit(failed || sem_close(done) || !(done = sem_open(name, 0)) || sem_post(done) ? errno : 0);
    }
    wait(&status);
    if (sem_unlink(name) || (errno = WEXITSTATUS(status))) return report(-1);
    return report(sem_trywait(done) || read(accept(server, 0, 0), &byte, 1) != 1 ? -1 : 0);
}

/* Talks to itself on a fixed port, and leaves that port in TIME_WAIT. */
static int loopback(void) {
    struct sockaddr_in ip = {AF_INET, htons(4567), {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (void *)&ip, sizeof ip) || listen(server, 1) || connect(client, (void *)&ip, sizeof ip))
        return report(-1);
    return report(close(accept(server, 0, 0)));
}

/* hold MIB PROCESSES: each has that much of its own, at once. */
static int hold(void) {
    for (int i = 0; i < number(1); i++)
        if (fork() == 0) return touch(number(0), MAP_PRIVATE), sleep(1), 0;
    return wait_all();
}

/* share MIB PROCESSES: all share the same pages, by fork and then by vfork. */
static int share(void) {
    touch(number(0), MAP_PRIVATE);
    for (int i = 0; i < number(1); i++)
        if (fork() == 0) return usleep(200000), 0;
    if (vfork() == 0) usleep(200000), _exit(0);
    return wait_all();
}

/* hide MIB: keeps that much in shared pages that are in no page table. */
static int hide(void) {
    for (int i = 0; i < number(0); i += 4) {
        char *memory = touch(4, MAP_SHARED);
        munmap(memory + 65536, 4 * MIB - 65536);
        madvise(memory, 65536, MADV_DONTNEED);
    }
    return usleep(300000), report(0);
}

static void *outlive(void *unused) {
    usleep(50000), touch(number(0), MAP_PRIVATE), sleep(1), exit(0);
    return unused;
}

static void *await_child(void *unused) { return wait(0), exit(report(0)), unused; }

/* headless MIB: in a parent and its child the first thread exits, and both look like zombies. */
static int headless(void) {
    pthread_t thread;
    signal(SIGCHLD, SIG_IGN);
    pthread_create(&thread, 0, fork() ? await_child : outlive, 0);
    pthread_exit(0);
}

/* stall: has lists of mappings that take seconds to read, and a reason for the watchdog to try. */
static int stall(void) {
    char name[201] = {0};
    if (chdir(getenv("TMPDIR"))) return 1;
    for (int i = 0; i < 50; i++)
        if (mkdir(memset(name, 'd', 200), 0700) || chdir(name)) return 1;
    int fd = open("file", O_RDWR | O_CREAT, 0600);
    for (int i = 0; i < 10000; i++) mmap(0, 4096, PROT_READ, MAP_PRIVATE, fd, 0);
    for (int i = 0; i < 20; i++)
        if (fork() == 0) return sleep(LIFETIME);
    return touch(1, MAP_SHARED), sleep(LIFETIME);
}

/* spike MIB [keep]: over before the watchdog is sure to take a sample. */
static int spike(void) {
    long size = number(0) * MIB;
    void *memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (!args[1]) munmap(memory, size);
    return report(0);
}

/* reserve MIB: address space that is never touched. Crashes if that is refused. */
static int reserve(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (mmap(0, number(0) * MIB, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) abort();
    return usleep(30000), report(0);
}

/* map PATH: has all of a file resident. */
static int map(void) {
    int fd = open(args[0], O_RDONLY);
    return report((long)mmap(0, lseek(fd, 0, SEEK_END), PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0));
}

/* maps PATH COUNT: has that many mappings of a file resident, and ends at once. */
static int maps(void) {
    int failed = 0;
    for (int i = 0; i < number(1); i++) {
        int fd = open(args[0], O_RDONLY);
        failed |= mmap(0, lseek(fd, 0, SEEK_END), PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0) == MAP_FAILED;
    }
    return report(-failed);
}

/* remap MIB: gives up a shared mapping of that size, and then holds a small one and that much of its own. */
static int remap(void) {
    munmap(touch(number(0), MAP_SHARED), number(0) * MIB);
    touch(1, MAP_SHARED), touch(number(0), MAP_PRIVATE);
    return usleep(100000), report(0);
}

/* store plain|hidden|nameless|mapped|reserved PATH MIB: puts that much in a file, and ignores every error. */
static int store(void) {
    static char block[MIB];
    long size = number(2) * MIB;
    signal(SIGXFSZ, SIG_IGN);
    if (!strcmp(args[0], "hidden")) prctl(PR_SET_DUMPABLE, 0);
    int fd = open(args[1], O_RDWR | O_CREAT, 0600);
    if (fd < 0) return report(fd);
    if (!strcmp(args[0], "nameless")) unlink(args[1]);
    if (!strcmp(args[0], "reserved")) return fallocate(fd, 0, 0, size), report(0);
    if (!strcmp(args[0], "mapped") && !ftruncate(fd, size)) {
        char *memory = mmap(0, size, PROT_WRITE, MAP_SHARED, fd, 0);
        return close(fd), memset(memory, 1, size), report(0);
    }
    for (int i = 0; i < number(2) && write(fd, block, MIB) == MIB; i++) {}
    if (!strcmp(args[0], "nameless")) sleep(1);
    return report(0);
}

/* spin MILLIS PROCESSES: one after another, and reaped by the kernel, so that rusage has none of it. */
static int spin(void) {
    signal(SIGCHLD, SIG_IGN);
    for (int i = 0; i < number(1); i++) {
        if (fork() == 0) return burn(number(0)), 0;
        wait(0);
    }
    return report(0);
}

/* burn MILLIS: in a session of its own, which some schedulers give a share of its own. */
static int burn_alone(void) { return setsid(), burn(number(0)), report(0); }

static void *rest(void *unused) { return sleep(LIFETIME), unused; }

/* count processes|threads|files [MOST]: how many it gets, up to 300. It holds them for a moment. */
static int count(void) {
    int got = 0;
    for (pthread_t thread; got < (args[1] ? number(1) : 300); got++) {
        int result = args[0][0] == 'p' ? fork() : args[0][0] == 'f' ? dup(1) : pthread_create(&thread, 0, rest, 0) ? -1 : 1;
        if (result < 0) break;
        if (result == 0) rest(0), _exit(0);
    }
    return usleep(100000), printf("%d", got) < 0;
}

/* linger ignore|stop|detach|abandon: does not want to end. */
static int linger(void) {
    for (int signal_number = 1; signal_number < 32; signal_number++) signal(signal_number, SIG_IGN);
    if (!strcmp(args[0], "stop")) raise(SIGSTOP);
    if ((!strcmp(args[0], "detach") || !strcmp(args[0], "abandon")) && fork() == 0) {
        setsid();
        if (fork() == 0) sleep(LIFETIME);
        _exit(0);
    }
    if (strcmp(args[0], "abandon")) sleep(LIFETIME);
    return wait(0), report(0);
}

/* hop PATH: is a new process, in a new session, faster than it can be found. Each adds a byte to PATH. */
static int hop(void) {
    int log = open(args[0], O_WRONLY | O_APPEND);
    if (fork()) return sleep(LIFETIME);
    for (time_t end = time(0) + LIFETIME / 3; time(0) < end && write(log, "", 1) == 1 && !fork();) setsid();
    return 0;
}

/* flood MIB: fills memory as fast as it can. The bound is for when nothing else stops it. */
static int flood(void) {
    for (int i = 0; i < number(0); i++) touch(1, MAP_PRIVATE);
    return report(0);
}

/* nest DEPTH: leaves that many closed folders, each in the last. */
static int nest(void) {
    if (chdir(getenv("TMPDIR"))) return 1;
    for (int i = 0; i < number(0); i++)
        if (mkdir("d", 0300) || chdir("d")) return 1;
    return report(0);
}

/* ioctl PATH REQUEST [NUMBER]: with that argument, or a buffer of zeros. */
static int control(void) {
    char zeros[256] = {0};
    int fd = open(args[0], O_RDWR | O_NOCTTY | O_NONBLOCK);
    return report(fd < 0 ? fd : syscall(SYS_ioctl, fd, number(1), args[2] ? number(2) : (long)zeros));
}

/* Writes each piece as soon as it has read it. */
static int echo(void) {
    char buffer[4096];
    for (ssize_t size; (size = read(0, buffer, sizeof buffer)) > 0;)
        if (write(1, buffer, size) != size || write(2, buffer, size) != size) return 1;
    return 0;
}

/* block splice|sendfile: waits for a silent socket, for a few seconds, with the lock of its stdout held. */
static int block(void) {
    int pair[2];
    struct timeval wait = {5};
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof wait);
    if (args[0][1] == 'p') return report(splice(pair[0], 0, 1, 0, 1, 0));
    return report(syscall(SYS_sendfile, 1, pair[0], 0L, 1L));
}

/* overfill: stops itself. It then fills 4 MB, writes a small file, frees the 4 MB, and prints the small file's size. */
static int overfill(void) {
    static char zeros[1000000];
    if (chdir(getenv("TMPDIR"))) return 1;
    int big = creat("big", 0600), small = creat("small", 0600);
    raise(SIGSTOP);
    for (int i = 0; i < 4; i++) write(big, zeros, sizeof zeros);
    write(small, zeros, 50000);
    return ftruncate(big, 0) || printf("%ld", (long)lseek(small, 0, SEEK_END)) < 0;
}

static void ignore(int unused) { (void)unused; }

/* ticking FOLDER: changes files there, and unmaps, under a fast timer whose signal restarts no system call. */
static int ticking(void) {
    struct sigaction action = {.sa_handler = ignore};
    if (chdir(args[0]) || sigaction(SIGALRM, &action, 0)) return 1;
    ualarm(200, 200);
    for (int i = 0; i < 500; i++)
        if (close(creat("a", 0600)) || rename("a", "b") || unlink("b") || mkdir("d", 0700) || rmdir("d") ||
            munmap((void *)(1L << 36), 1024 * MIB))
            return report(-1);
    return report(0);
}

/* hangup PATH: waits, never sleeping, for its stdin to be closed. Notes in PATH when it begins and ends. */
static int hangup(void) {
    struct pollfd input = {0};
    int log = open(args[0], O_WRONLY | O_TRUNC);
    alarm(LIFETIME);
    if (write(log, "waiting", 7) != 7) return 1;
    while (!poll(&input, 1, 0)) {}
    return report(write(log, ", closed", 8));
}

/* can INDEX: binds to that interface if it can, and sends a frame to it either way. */
static int can(void) {
    struct sockaddr_can address = {.can_family = AF_CAN, .can_ifindex = number(0)};
    struct can_frame frame = {.can_id = 0x126};
    int fd = socket(AF_CAN, SOCK_RAW, CAN_RAW);
    bind(fd, (struct sockaddr *)&address, sizeof address);
    return report(sendto(fd, &frame, sizeof frame, 0, (struct sockaddr *)&address, sizeof address));
}

/* chips BUS: opens the bus for each of the addresses 0x50 and 0x51, and then prints the register 1 of each. */
static int chips(void) {
    int fds[2];
    for (int i = 0; i < 2; i++)
        if (ioctl(fds[i] = open(args[0], O_RDWR), I2C_SLAVE, 0x50 + i)) return 1;
    for (int i = 0; i < 2; i++) {
        union i2c_smbus_data data;
        if (ioctl(fds[i], I2C_SMBUS, &(struct i2c_smbus_ioctl_data){I2C_SMBUS_READ, 1, I2C_SMBUS_BYTE_DATA, &data}))
            return 1;
        printf("%d ", data.byte);
    }
    return 0;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(void);
    } tries[] = {
        {"call", call},   {"shielded", shielded}, {"foreign", foreign}, {"connect", connect_to}, {"loopback", loopback},
        {"hold", hold},   {"share", share},       {"hide", hide},       {"headless", headless},  {"spike", spike},
        {"map", map},     {"reserve", reserve},   {"spin", spin},       {"count", count},        {"linger", linger},
        {"echo", echo},   {"stall", stall},       {"hop", hop},         {"flood", flood},        {"nest", nest},
        {"ioctl", control}, {"send", send_to},     {"talk", talk},       {"sneak", sneak},
        {"hangup", hangup}, {"maps", maps},         {"remap", remap},     {"store", store},
        {"burn", burn_alone}, {"block", block}, {"ticking", ticking},
        {"ask", ask}, {"overfill", overfill}, {"lookups", lookups}, {"race", race}, {"together", together},
        {"can", can},     {"chips", chips},
    };
    args = argv + 2;
    for (size_t i = 0; argc > 1 && i < sizeof tries / sizeof *tries; i++)
        if (!strcmp(argv[1], tries[i].name)) return tries[i].run();
    return 2;
}
