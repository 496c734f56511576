/* The world of gymnasium's Pendulum-v1, with the packed policy at the motor. */
#include "policy.h"

typedef struct {
    float up, side; /* the cosine and the sine of the angle from upright */
    float speed;    /* in radians a second */
    float torque;   /* the policy's last */
    policy_state agent;
} pendulum;

/* Let it hang at rest, and start an episode. */
void pendulum_reset(pendulum *world);

/* Ask the policy, and move on by 0.05 s. Returns the policy's status. */
int pendulum_step(pendulum *world);
