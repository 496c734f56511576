/* What the page calls. */
#include "pendulum.h"

#define EXPORT(name) __attribute__((export_name(name)))

static pendulum world;

EXPORT("selfTest") int self_test(void) { return policy_self_test(&world.agent); }
EXPORT("reset") void reset(void) { pendulum_reset(&world); }
EXPORT("step") int step(void) { return pendulum_step(&world); }
EXPORT("push") void push(float speed) { world.speed += speed; }
EXPORT("up") float up(void) { return world.up; }
EXPORT("side") float side(void) { return world.side; }
EXPORT("torque") float torque(void) { return world.torque; }
