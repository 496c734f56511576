/* Prove the port, then swing the pendulum up. Every machine prints the same digits. */
#include <stdio.h>

#include "pendulum.h"

int main(void)
{
    static pendulum world;
    if (policy_self_test(&world.agent) != 0) {
        puts("self-test failed");
        return 1;
    }
    puts("self-test passed");

    pendulum_reset(&world);
    for (int step = 1; step <= 200; step++) {
        const int status = pendulum_step(&world);
        if (status != POLICY_OK) {
            printf("step %d: status %d\n", step, status);
            return 1;
        }
        if (step % 40 == 0) printf("step %3d: height %12.9f, torque %12.9f\n", step, world.up, world.torque);
    }
    return 0;
}
