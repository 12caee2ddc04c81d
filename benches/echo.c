/* Copies stdin to stdout. Built static, so that a call's cost is the sandbox's and not a loader's. */
#include <unistd.h>

int main(void) {
    char buffer[4096];
    for (ssize_t count; (count = read(0, buffer, sizeof buffer)) > 0;)
        if (write(1, buffer, count) != count) return 1;
    return 0;
}
