#include "pendulum.h"

#include <math.h>

void pendulum_reset(pendulum *world)
{
    world->up = -1;
    world->side = world->speed = world->torque = 0;
    policy_reset(&world->agent);
}

int pendulum_step(pendulum *world)
{
    const policy_obs obs = {{world->up, world->side, world->speed}};
    policy_action action;
    const int status = policy_act(&world->agent, &obs, &action);
    if (status != POLICY_OK) return status;

    world->torque = action.value[0];
    world->speed = fmaxf(-8, fminf(8, world->speed + (15 * world->side + 3 * world->torque) * 0.05f));

    /* Turn by a small angle, without sinf and cosf, whose last bits differ between C libraries. */
    const float angle = world->speed * 0.05f, tangent = angle * (1 + angle * angle / 3);
    const float up = world->up - world->side * tangent, side = world->side + world->up * tangent;
    const float length = sqrtf(up * up + side * side);
    world->up = up / length;
    world->side = side / length;
    return POLICY_OK;
}
