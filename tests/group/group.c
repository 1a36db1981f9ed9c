/* The rank group. */
#include "job.h"

#include "c/served.h"

#include <sys/mman.h>

int main(void)
{
    job = mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (job == MAP_FAILED || enter_scratch_folder(NULL))
        return 1;
    job->reserved_port = -1;
    int failures = test_calls();
    failures += test_failures();
    failures += test_launchers();
    if (leave_scratch_folder(NULL)) {
        print_error("the ranks have left files behind\n");
        failures++;
    }
    return failures != 0;
}
